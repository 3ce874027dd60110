#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "device/copier.h"
#include "table/row_sum.h"
#include "worker/call.h"

namespace kvstore {

// Shares a call's ids out among its key's blocks, and moves rows between the user's arrays and the
// blocks' payloads. All that happens on the CPU, so arrays on a GPU are copied whole. The lanes'
// threads, or the local store's, use it side by side, each for its own blocks. Failures throw
// Error.
class RowTransfer {
 public:
  // One thread's memory, which one transfer after another can use.
  struct Scratch {
    BufferPool& pool;
    DistinctIds distinct;
    RowSum sum;
  };

  // Touches no array yet. `key` outlives this. Up to `threads` threads share the sorting.
  RowTransfer(const KeySpec& key, const CallMemory& memory, int threads);

  // Each thread calls this once nothing else is at work on the arrays, and then Sort once the
  // ticket has landed. Sort does what no other thread has begun, and waits for the rest.
  Copier::Ticket Fetch(Copier& copier, BufferPool& pool);
  void Sort();

  bool NamesRowsOf(std::uint32_t block) const;
  // These return a block's payload, in which no id repeats.
  Buffer PackPush(std::uint32_t block, Codec codec, Scratch& scratch) const;
  Buffer PackPull(std::uint32_t block, Scratch& scratch);
  // Copies the rows that answer PackPull to their places in the output.
  void Unpack(std::uint32_t block, const std::byte* rows) const;
  // Call this once for each block of a pull. The last call delivers the output to its GPU.
  Copier::Ticket EndBlock(Copier& copier);

 private:
  // An id, and its place in the user's arrays.
  struct Route {
    std::int64_t id;
    std::uint32_t position;
    // Its place in a pull's payload.
    std::uint32_t number;
  };

  // Consecutive ids are a chunk, which is sorted by itself. A block's routes are those of each
  // chunk in turn, and so in the order of the ids, however many chunks there are.
  std::span<Route> RoutesOf(std::uint32_t chunk, std::uint32_t block) const;
  std::size_t CountRoutes(std::uint32_t block) const;
  std::size_t StartOf(std::uint32_t chunk) const { return memory_.num_ids * chunk / chunks_; }
  template <typename Id>
  void SortChunk(std::uint32_t chunk);

  const KeySpec& key_;
  const CallMemory memory_;
  const std::uint32_t chunks_;

  std::mutex fetch_mutex_;
  bool fetch_began_ = false;
  Buffer ids_;
  Buffer gradients_;
  Buffer output_;
  Buffer routes_;
  Buffer block_of_id_;
  // For each chunk, where each block's routes end.
  std::vector<std::uint32_t> ends_;

  std::atomic<std::uint32_t> chunks_begun_ = 0;
  std::atomic<std::uint32_t> chunks_sorted_ = 0;
  std::atomic<bool> has_bad_id_ = false;
  std::atomic<std::uint32_t> blocks_left_;
};

}  // namespace kvstore
