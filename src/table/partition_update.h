#pragma once

#include <cstddef>
#include <vector>

#include "table/partition.h"

// The body of Partition::Update: admission, the optimizer's step, expiry and eviction. Only
// Partition calls it, on the thread that owns the partition.
namespace kvstore {

// Admits, updates and evicts rows, in a partition whose layout has the rule's state. Throws Error.
void UpdatePartition(Partition& partition, const Rule& rule, const RowGradients& gradients,
                     BufferPool& pool, Partition::Ceiling& ceiling);

// Returns the optimizer state with which a new row's record ends.
std::vector<std::byte> FreshState(const KeySpec& table, const RowLayout& layout, const Rule& rule);

}  // namespace kvstore
