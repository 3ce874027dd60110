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

// A store's unfinished transfers, as its callers see them. Its owner's mutex guards it.
class InflightTransfers {
 public:
  using Completions = std::vector<std::shared_ptr<Completion>>;

  // The transfers of one key.
  class Account {
   public:
    // Queued transfers keep their arrays alive, so a program that never waits must be made to.
    // Waits, without the lock, until the key may have another of `bytes`.
    absl::Status WaitForRoom(std::size_t bytes, std::unique_lock<std::mutex>& lock);
    void Add(std::shared_ptr<Completion> done) { open_.push_back(std::move(done)); }

   private:
    SmallQueue<std::shared_ptr<Completion>> open_;
  };

  // The address is stable.
  Account& For(KeyId key) { return accounts_[key]; }
  // Once for each transfer, whose keys' accounts have it too.
  void Add(std::shared_ptr<Completion> done);

  Completions Unsettled();
  // Also for the transfers' callbacks, and for what those start. Takes the owner's mutex.
  absl::Status WaitAll(std::mutex& mutex);
  static absl::Status WaitFor(const Completions& completions);

 private:
  void Sweep();

  absl::node_hash_map<KeyId, Account> accounts_;
  // With some that have settled.
  Completions open_;
  std::size_t sweep_at_ = 0;
  std::uint64_t started_by_callbacks_ = 0;
};

}  // namespace kvstore
