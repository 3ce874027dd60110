#include "checkpoint/path.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace kvstore::checkpoint {
namespace {

// One slash is enough, because Python's pathlib turns "s3://b" into "s3:/b".
bool IsUrl(const std::string& path) {
  const auto in_scheme = [](char c) {
    return absl::ascii_isalnum(c) || c == '+' || c == '-' || c == '.';
  };
  const std::size_t colon = path.find(":/");
  return colon != std::string::npos && absl::ascii_isalpha(path.front()) &&
         std::ranges::all_of(path.substr(0, colon), in_scheme);
}

// An empty name stands for this process's user.
std::optional<std::string> HomeOf(const std::string& user) {
  const char* home = std::getenv("HOME");
  if (user.empty() && home != nullptr && *home != '\0') return home;
  passwd entry = {};
  passwd* found = nullptr;
  std::vector<char> strings(std::size_t{64} << 10);
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  }
  if (found == nullptr) return std::nullopt;
  return found->pw_dir;
}

}  // namespace

absl::StatusOr<std::string> ExpandPath(const std::string& path) {
  if (IsUrl(path)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "'%s' is a URL, but checkpoints are read and written as files. Give a path on a local or "
        "mounted file system, and copy to or from other storage with its own tool. For a local "
        "folder of that name, put './' before it.",
        path));
  }
  if (!path.starts_with('~')) return path;
  const std::size_t end = std::min(path.find('/'), path.size());
  if (const std::optional<std::string> home = HomeOf(path.substr(1, end - 1))) {
    return *home + path.substr(end);
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "'%s' begins with '%s', which is no user's home on this host. Give the whole path. For a "
      "local folder of that name, put './' before it.",
      path, path.substr(0, end)));
}

}  // namespace kvstore::checkpoint
