#pragma once

#include <cstdint>

#include "checkpoint/json.h"
#include "checkpoint/part_header.h"
#include "kvstore/table.h"

// The members that a table adds to a part's metadata. Reading throws as json.h says.

namespace kvstore::checkpoint {

// All but the type.
JsonMembers FromTableOptions(const TableOptions& options);
// Leaves the ranges to CheckTableOptions.
TableOptions AsTableOptions(JsonValue entry, DType dtype);

// All but the step.
JsonMembers FromPartition(const StoredPartition& partition);
StoredPartition AsPartition(JsonValue entry, std::int64_t step);

}  // namespace kvstore::checkpoint
