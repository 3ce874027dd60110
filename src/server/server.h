#pragma once

#include "absl/status/status.h"
#include "base/config.h"
#include "kvstore/registry.h"
#include "node/host.h"

namespace kvstore {

// Plays a server until the job ends.
absl::Status RunServer(const Config& config, const Registry& registry, Host& host);

}  // namespace kvstore
