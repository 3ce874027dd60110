#pragma once

#include "absl/status/status.h"
#include "base/config.h"
#include "node/host.h"

namespace kvstore {

// Runs a store's scheduler, and blocks until the job ends or the process is interrupted.
// RunServiceRole and the simulator call it. The work is done on a loop thread from `host`.
absl::Status RunScheduler(const Config& config, Host& host);

}  // namespace kvstore
