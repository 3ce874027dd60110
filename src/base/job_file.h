#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/config.h"

// Reads the NAME=value file that `kvlaunch --job-file` writes, with which a reader or kvctl finds a
// running job. They call it once, on the thread that connects.
namespace kvstore {

// Returns a reader's configuration. The variables that identify the job come from the file and
// `overrides` alone, never from the environment.
absl::StatusOr<Config> ReadJobFile(const std::string& path, const Options& overrides);

}  // namespace kvstore
