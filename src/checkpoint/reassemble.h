#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "checkpoint/part_reader.h"
#include "protocol/key_spec.h"
#include "updater/block_image.h"

// Builds a dense block from saved blocks that may have been split differently. Only
// Checkpoint::Read calls it, on the thread that loads.
namespace kvstore::checkpoint {

// Makes a block of `layout` from `pieces`, which are all the saved blocks of that key, as
// Checkpoint::Read describes. Throws Error if memory runs out.
absl::StatusOr<BlockImage> Reassemble(std::span<const Piece> pieces, const KeySpec& layout,
                                      std::uint32_t block);

}  // namespace kvstore::checkpoint
