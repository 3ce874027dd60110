#pragma once

#include <memory>
#include <vector>

#include "base/crew.h"
#include "server/block_updater.h"
#include "server/shard_context.h"

namespace kvstore {

// Spreads updates over threads, while the loop waits, so that nothing else in a server needs a
// lock. A built-in's loop over a block runs at once. Other updates are collected for a turn of
// the loop, and then run side by side.
class UpdateQueue {
 public:
  // A block has one at a time.
  class Update {
   public:
    virtual ~Update() = default;
    virtual void Begin() {}
    // On any thread. It touches only the block's contents, and may throw.
    virtual absl::Status Compute(BlockUpdater& updater) = 0;
    virtual void Finish() {}
  };

  UpdateQueue(ShardContext& context, int threads);

  // Whether an update that moves so much, and cannot be split, is worth another thread's while.
  bool Takes(std::size_t bytes) const {
    return updaters_.size() > 1 && bytes >= context_.config.tuning.block_bytes / 16;
  }
  void Add(Block& block, std::unique_ptr<Update> update);
  void RunNow(Update& update);

  // Carries out all that were added. That must precede any other use of their blocks, and any
  // change of the map, the keys or the attendance.
  void Settle();
  void SettleIfQueued(const Block& block) {
    if (block.queued) Settle();
  }

 private:
  struct Queued {
    Block* block;
    std::unique_ptr<Update> update;
    absl::Status outcome;
  };

  absl::Status Compute(Update& update, BlockUpdater& updater);
  void Finish(Update& update, absl::Status outcome);

  ShardContext& context_;
  // By thread.
  std::vector<BlockUpdater> updaters_;
  std::vector<Queued> queued_;
  Crew crew_;
};

// KVSTORE_SERVER_THREADS, or by default this server's share of its host's cores.
int UpdateThreads(const Config& config, const JobMap& map, ServerId self, int cores);

}  // namespace kvstore
