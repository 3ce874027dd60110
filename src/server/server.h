#pragma once

#include "absl/status/status.h"
#include "base/config.h"
#include "kvstore/registry.h"
#include "node/host.h"

namespace kvstore {

// Runs a server until the job ends, and returns the job's outcome. RunServiceRole calls it. The
// calling thread only waits: the lanes and the scheduler client have threads of their own.
absl::Status RunServer(const Config& config, const Registry& registry, Host& host);

}  // namespace kvstore
