#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace kvstore {

// A file of settings, without a byte-order mark. The error is only the reason, for a caller to add
// what the file is for.
absl::StatusOr<std::string> ReadSmallTextFile(const std::string& path);

}  // namespace kvstore
