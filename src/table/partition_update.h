#pragma once

#include <cstddef>
#include <vector>

#include "table/partition.h"

// For Partition alone.
namespace kvstore {

// Admits, updates and evicts rows, in a partition whose layout has the rule's state. Throws Error.
void UpdatePartition(Partition& partition, const Rule& rule, const RowGradients& gradients,
                     BufferPool& pool, Partition::Ceiling& ceiling);

// The end of a new row's record.
std::vector<std::byte> FreshState(const KeySpec& table, const RowLayout& layout, const Rule& rule);

}  // namespace kvstore
