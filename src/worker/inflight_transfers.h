#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "base/completion.h"
#include "base/small_queue.h"
#include "protocol/key_spec.h"

namespace kvstore {

// A store's unfinished transfers, kept for WaitAll and to limit each key's backlog. Engine and the
// local store each own one, and call it on the user's threads under their own mutex.
class InflightTransfers {
 public:
  using Completions = std::vector<std::shared_ptr<Completion>>;

  // The transfers of one key.
  class Backlog {
   public:
    // Queued transfers keep their arrays alive, so a program that never waits must be made to.
    // Waits, without the lock, until the key may have another of `bytes`.
    absl::Status WaitForRoom(std::size_t bytes, std::unique_lock<std::mutex>& lock);
    void Add(std::shared_ptr<Completion> done) { open_.push_back(std::move(done)); }

   private:
    SmallQueue<std::shared_ptr<Completion>> open_;
  };

  // The address is stable.
  Backlog& For(KeyId key) { return backlogs_[key]; }
  // Call this once for each transfer, besides adding it to the backlog of each of its keys.
  void Add(std::shared_ptr<Completion> done);

  Completions Unsettled();
  // Also waits for the transfers' callbacks, and for what those start. Locks the owner's `mutex`.
  absl::Status WaitAll(std::mutex& mutex);
  static absl::Status WaitFor(const Completions& completions);

 private:
  void Sweep();

  absl::node_hash_map<KeyId, Backlog> backlogs_;
  // Those that have settled stay here until the next Sweep.
  Completions open_;
  std::size_t sweep_at_ = 0;
  std::uint64_t started_by_callbacks_ = 0;
};

}  // namespace kvstore
