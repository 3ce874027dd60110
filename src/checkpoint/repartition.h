#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "checkpoint/part_reader.h"
#include "table/partition.h"

// Builds a table's partition from saved ones, whose number or options may differ. Only
// Checkpoint::ReadPartition calls it, on the thread that loads.
namespace kvstore::checkpoint {

// `pieces` are all of the table's saved partitions. Of those that overlap `block`, the first with
// the highest clock gives the clock, the rule and the step. Every record keeps its age. State that
// a row lacks, or has from another rule, is zeros. Expired records are kept only if the partitions
// and max_age are the same. Throws Error.
Partition Repartition(std::span<const Piece> pieces, const std::shared_ptr<const KeySpec>& table,
                      std::uint32_t block);

}  // namespace kvstore::checkpoint
