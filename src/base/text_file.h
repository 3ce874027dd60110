#pragma once

#include <string>

#include "absl/status/statusor.h"

// Reads a small file of settings, such as a job file or a secret. The configuration code calls it
// at start-up, on any thread.
namespace kvstore {

// Strips a byte-order mark. An error gives only the reason; the caller adds what the file is for.
absl::StatusOr<std::string> ReadSmallTextFile(const std::string& path);

}  // namespace kvstore
