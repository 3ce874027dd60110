#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <regex>
#include <stdexcept>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/file.h"
#include "commands.h"
#include "nlohmann/json.hpp"

namespace kvctl {
namespace {

namespace fs = std::filesystem;
using kvstore::checkpoint::BytesOf;
using kvstore::checkpoint::StagedFile;

// The depth is limited because Json::dump recurses.
constexpr int kDeepest = 16;

std::vector<fs::path> FindTimelines(const std::string& directory) {
  const std::regex name(R"((worker-\d+|server-\d+|reader)-\d+\.json)");
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, error)) {
    if (std::regex_match(entry.path().filename().string(), name)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  if (!files.empty()) return files;
  throw std::runtime_error(absl::StrFormat(
      "no timelines in '%s'%s. Run the job with KVSTORE_TIMELINE_DIR, and give that directory.",
      directory, error ? ": " + error.message() : ""));
}

// Parses event by event, since a file is unfinished if its node still runs or was killed.
std::string ReadEvents(const fs::path& path, std::uint64_t& count) {
  std::ifstream file(path);
  if (!file) {
    throw std::runtime_error(absl::StrFormat("cannot read '%s': %s. Check its permissions.",
                                             path.string(), kvstore::ErrnoText(errno)));
  }
  using Json = nlohmann::json;
  std::string events;
  const auto take = [&](int depth, Json::parse_event_t step, const Json& value) {
    if (depth > kDeepest || (depth == 0 && step == Json::parse_event_t::object_start))
      throw std::runtime_error("it is not a list of events");
    if (depth != 1 || step != Json::parse_event_t::object_end) return true;
    absl::StrAppend(&events, count++ == 0 ? "\n" : ",\n",
                    value.dump(-1, ' ', /*ensure_ascii=*/true));
    return false;
  };
  const absl::Status parsed = kvstore::Catching([&] { std::ignore = Json::parse(file, take); });
  if (parsed.ok() || file.eof()) return events;
  throw std::runtime_error(
      absl::StrFormat("'%s' is damaged: %s. Give the file as its node wrote it, or remove it.",
                      path.string(), parsed.message()));
}

}  // namespace

void MergeTimelines(const Arguments& arguments) {
  const std::vector<fs::path> files = FindTimelines(arguments.operands[0]);
  const std::string& target = arguments.operands[1];
  std::error_code ignored;
  if (std::ranges::any_of(
          files, [&](const fs::path& file) { return fs::equivalent(file, target, ignored); })) {
    throw std::invalid_argument("'" + target + "' is a node's timeline. Give another name.");
  }
  auto out = kvstore::ValueOrThrow(StagedFile::Create(fs::absolute(target).parent_path(), target));
  std::uint64_t events = 0;
  std::uint64_t written = 0;
  const auto append = [&](const std::string& text) {
    kvstore::ThrowIfError(out.WriteAt(written, BytesOf(text)));
    written += text.size();
  };
  append("[");
  for (const fs::path& file : files) append(ReadEvents(file, events));
  append("\n]\n");
  kvstore::ThrowIfError(out.Commit());
  std::cout << "merged " << events << " events of " << files.size() << " nodes into " << target
            << "\n";
}

}  // namespace kvctl
