#pragma once

#include <cstdint>

#include "checkpoint/json.h"
#include "checkpoint/part_header.h"
#include "kvstore/table.h"

// The members that a table adds to a part's metadata. Only part_header.cc calls these, on any
// thread. Reading throws as json.h says.

namespace kvstore::checkpoint {

// Writes every option except the type.
JsonMembers FromTableOptions(const TableOptions& options);
// Leaves the ranges to CheckTableOptions.
TableOptions AsTableOptions(JsonValue entry, DType dtype);

// Writes every counter except the step.
JsonMembers FromPartition(const StoredPartition& partition);
StoredPartition AsPartition(JsonValue entry, std::int64_t step);

}  // namespace kvstore::checkpoint
