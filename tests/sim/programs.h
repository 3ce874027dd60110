#pragma once

#include <string>

#include "base/config.h"
#include "kvstore/registry.h"
#include "sim/model.h"
#include "sim/process.h"

// The main functions of the processes that use the store. They throw what it throws.

namespace kvstore::sim {

// Follows the plan's steps. `folder` is for checkpoints.
void RunWorker(Process& process, const Config& config, const Registry& registry, Model& model,
               const std::string& folder);

// Reads keys at random until the store fails or the job ends.
void RunReader(Process& process, const Config& config, const Registry& registry, Model& model);

}  // namespace kvstore::sim
