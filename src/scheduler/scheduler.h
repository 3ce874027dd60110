#pragma once

#include "absl/status/status.h"
#include "base/config.h"
#include "node/host.h"

namespace kvstore {

// Plays the scheduler until the job ends.
absl::Status RunScheduler(const Config& config, Host& host);

}  // namespace kvstore
