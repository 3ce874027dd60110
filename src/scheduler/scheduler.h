#pragma once

#include "absl/status/status.h"
#include "base/config.h"

namespace kvstore {

// Plays the scheduler on this thread, until the job ends.
absl::Status RunScheduler(const Config& config);

}  // namespace kvstore
