#pragma once

#include <vector>

#include "kvstore/kvstore.h"
#include "store_trainer.h"
#include "workloads.h"

namespace kvbench {

// These throw if a value is wrong, and are only in a build with CUDA.

// Times each workload's step from the memory of `options.device`, beside what bounds it.
void TimeGpuSteps(const std::vector<Workload>& workloads, kvstore::KVStore& store,
                  const StepOptions& options);

// Times each built-in optimizer's fused update, beside a copy within the GPU.
void TimeGpuUpdates(kvstore::Device gpu);

}  // namespace kvbench
