#pragma once

#include <cstdint>

#include "kvstore/kvstore.h"
#include "store_trainer.h"
#include "workloads.h"

namespace kvbench {

// Each reports the busiest thread's share of its process's CPU time, for the worker and the server
// where that is highest. Filling and checking do not count. Every server must be on this host.
void MeasureThreadsInSteps(kvstore::KVStore& store, const Workload& workload,
                           const StepOptions& options);
void MeasureThreadsInTables(kvstore::KVStore& store, std::int64_t rows);

}  // namespace kvbench
