#include "data_files.h"

#include <cctype>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace mlp {
namespace {

namespace fs = std::filesystem;

struct Candidate {
  fs::path path;
  // The words before `part`, such as "emnist-digits-".
  std::string data_set;
  // "train-images", "train-labels", "test-images" or "test-labels".
  std::string part;
};

std::vector<std::string> LowerCaseWords(std::string name) {
  for (char& c : name) {
    c = c == '-' || c == '_' || c == '.'
            ? ' '
            : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  std::istringstream stream(name);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

bool DescribesTheFormat(const std::string& word) {
  static const std::set<std::string> kWords = {"ubyte", "byte",   "sbyte", "short", "int",
                                               "float", "double", "gz",    "gzip"};
  return word.starts_with("idx") || kWords.contains(word);
}

// Names have the form [data set] (train | test | t10k) (images | labels) [format].
std::optional<Candidate> ParseName(const fs::path& path) {
  const std::string name = path.filename().string();
  if (name.starts_with('.')) return std::nullopt;
  std::vector<std::string> words = LowerCaseWords(name);
  while (!words.empty() && DescribesTheFormat(words.back())) words.pop_back();
  if (words.size() < 2) return std::nullopt;

  const std::string& kind = words.back();
  const std::string split = words.end()[-2] == "t10k" ? "test" : words.end()[-2];
  if (kind != "images" && kind != "labels") return std::nullopt;
  if (split != "train" && split != "test") return std::nullopt;
  Candidate candidate = {.path = path, .part = split + "-" + kind};
  for (std::size_t i = 0; i + 2 < words.size(); ++i) candidate.data_set += words[i] + "-";
  return candidate;
}

// Sorted by name, and all of one data set.
std::vector<Candidate> ListCandidates(const fs::path& directory) {
  std::error_code error;
  const fs::directory_iterator entries(directory, error);
  if (error) {
    throw std::runtime_error("cannot list " + directory.string() + ": " + error.message() +
                             ". Pass --data a directory of IDX files, or install the package "
                             "dataset-fashion-mnist for the default one.");
  }
  std::vector<Candidate> candidates;
  for (const fs::path& path : std::set<fs::path>(begin(entries), end(entries))) {
    const std::optional<Candidate> candidate = ParseName(path);
    if (!candidate || fs::is_directory(path, error)) continue;
    if (!candidates.empty() && candidates.front().data_set != candidate->data_set) {
      throw std::runtime_error(directory.string() + " holds more than one data set, such as " +
                               candidates.front().path.filename().string() + " and " +
                               path.filename().string() +
                               ". Move or link one set's four files into a directory of its own.");
    }
    candidates.push_back(*candidate);
  }
  return candidates;
}

// Unpacking often leaves a file next to its .gz, which is fine so long as the two agree.
DataFile ReadPart(const fs::path& directory, const std::vector<Candidate>& candidates,
                  const std::string& part) {
  std::optional<DataFile> file;
  for (const Candidate& candidate : candidates) {
    if (candidate.part != part) continue;
    if (!file) {
      file = {candidate.path, IdxArray::Read(candidate.path)};
    } else if (IdxArray::Read(candidate.path) != file->array) {
      throw std::runtime_error(file->path.string() + " and " + candidate.path.string() +
                               " differ, but both are named as the " + part + ". Remove one.");
    }
  }
  if (!file) {
    const std::string prefix = candidates.empty() ? "" : candidates.front().data_set;
    const std::string format = part.ends_with("images") ? "-idx3-ubyte" : "-idx1-ubyte";
    throw std::runtime_error(directory.string() + " has no file named like " + prefix + part +
                             format + (part.starts_with("test") ? " (or t10k for test)" : "") +
                             ", plain or .gz. Add it, or pass --data the directory that has it.");
  }
  return *std::move(file);
}

}  // namespace

DataFiles ReadDataFiles(const fs::path& directory) {
  const std::vector<Candidate> candidates = ListCandidates(directory);
  DataFiles files;
  files.train_images = ReadPart(directory, candidates, "train-images");
  files.train_labels = ReadPart(directory, candidates, "train-labels");
  files.test_images = ReadPart(directory, candidates, "test-images");
  files.test_labels = ReadPart(directory, candidates, "test-labels");
  return files;
}

}  // namespace mlp
