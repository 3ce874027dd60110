#pragma once

#include <string>

#include "absl/status/statusor.h"

// Interprets a checkpoint's path as a user has typed it. KVStore's Save and Load and kvctl call it,
// on the user's thread.
namespace kvstore::checkpoint {

// Replaces a leading `~` or `~user` by that home directory, and refuses a URL, which would
// otherwise name a local folder such as `s3:`.
absl::StatusOr<std::string> ExpandPath(const std::string& path);

}  // namespace kvstore::checkpoint
