#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/memory.h"
#include "base/shared_arena.h"
#include "kvstore/device.h"

// Host memory that GPUs copy to and from without the CPU. Any HostRegion can be that: it is pinned
// when a GPU first needs it, and stays so while it lasts. Thread-safe.
namespace kvstore {

// The most of a staging pool that can be pinned. Beyond that, its buffers come from the heap.
inline constexpr std::size_t kMostStagingBytes = std::size_t{512} << 20;

// Buffers for blocks on their way to or from a GPU. They lie in `arena`, so a van can lend them to
// the servers of this host. With a null arena, this is the pool that the whole process shares.
BufferPool StagingPool(std::shared_ptr<SharedArena> arena = nullptr);

// The longest start of `bytes` that one copy can reach by DMA, or nothing if it cannot be pinned. A
// ring's bytes may come back under another address. `user` is any GPU in use.
std::span<std::byte> PinnedStart(Device user, std::span<std::byte> bytes);

}  // namespace kvstore
