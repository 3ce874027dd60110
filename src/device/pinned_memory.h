#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/memory.h"
#include "base/shared_arena.h"
#include "kvstore/device.h"

// Host memory that GPUs reach by DMA. Any HostRegion qualifies: it is pinned when a GPU first needs
// it, and stays pinned while it lives. Copier, CopyBytes and LaunchList call this, on any thread.
namespace kvstore {

// The most of a staging pool that can be pinned. Beyond that, its buffers come from the heap.
inline constexpr std::size_t kMostStagingBytes = std::size_t{512} << 20;

// Buffers for blocks on their way to or from a GPU. They lie in `arena`, so a van can lend them to
// the servers of this host. With a null arena, this is the pool that the whole process shares.
BufferPool StagingPool(std::shared_ptr<SharedArena> arena = nullptr);

// Returns the longest prefix of `bytes` that one DMA copy can reach, or nothing if it cannot be
// pinned. For a mirrored ring, the result may be an alias of `bytes`. `user` is any GPU in use.
std::span<std::byte> PinnedStart(Device user, std::span<std::byte> bytes);

}  // namespace kvstore
