#pragma once

#include <deque>
#include <memory>
#include <span>

#include "base/thread_pool.h"
#include "device/copier.h"
#include "worker/local_key.h"

namespace kvstore {

// Runs the transfers of a store that has no servers, for keys on the CPU. Their blocks are shared
// out among threads, and each is worked on as a server would, so the bits do not depend on how many
// there are. A user's updater stays on the calling thread. One thread at a time calls it.
class CpuRunner {
 public:
  // `pool` outlives this.
  CpuRunner(int threads, Duration timeout, BufferPool& pool);

  // The transfers have one op, are independent of each other, and have at most one source each. No
  // GPU is at work on their arrays. Returns when the targets are written. Throws Error.
  void Run(std::span<const LocalTransfer> transfers);
  // After a failure: waits until no copy touches the arrays. If it cannot, keeps them that long.
  absl::Status Drain(const std::shared_ptr<void>& arrays);

 private:
  // What a thread needs of its own.
  struct Tools {
    Tools(Duration timeout, BufferPool& pool) : copier(timeout), scratch{pool} {}

    Copier copier;
    RowTransfer::Scratch scratch;
  };
  struct Block {
    const LocalTransfer* transfer;
    std::uint32_t index;
  };

  void RunWhole(std::span<const LocalTransfer> transfers);
  static void RunBlocks(std::span<const Block> blocks, Copier& copier);
  void RunRows(const LocalTransfer& transfer);
  void ForEachJob(std::size_t jobs, bool side_by_side, ThreadPool::Work work);

  std::deque<Tools> tools_;
  ThreadPool threads_;
};

}  // namespace kvstore
