#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/config.h"

namespace kvstore {

// A reader's configuration, from the NAME=value lines that `kvlaunch --job-file` writes. Which job
// it is comes from the file and `overrides` alone, never from the environment.
absl::StatusOr<Config> ReadJobFile(const std::string& path, const Options& overrides);

}  // namespace kvstore
