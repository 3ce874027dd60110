#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace kvstore::checkpoint {

// For a path as a user gave it: replaces a leading `~` or `~user` by that home, and refuses a URL,
// which would otherwise name a local folder such as `s3:`.
absl::StatusOr<std::string> ExpandPath(const std::string& path);

}  // namespace kvstore::checkpoint
