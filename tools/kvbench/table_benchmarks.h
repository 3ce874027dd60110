#pragma once

#include <cstdint>

#include "benchmark.h"
#include "kvstore/kvstore.h"

namespace kvbench {

// Times pulls and pushes of tables that have `rows` rows, or ten times as many, and measures the
// servers' memory. Every worker calls this, and rank 0 prints. Throws if any row is wrong.
void RunTableBenchmarks(kvstore::KVStore& store, std::int64_t rows);

// Fills a table with `rows` rows. In each step, every worker pulls and then pushes a random tenth.
CheckedStep MakeTableStep(kvstore::KVStore& store, std::int64_t rows);

}  // namespace kvbench
