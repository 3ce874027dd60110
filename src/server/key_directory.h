#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/memory.h"
#include "protocol/control.h"
#include "server/shard_context.h"
#include "server/stored_key.h"

namespace kvstore {

// A server's keys, and how they come to be: rank 0 declares a key and fills it, and the other
// workers' declarations are answered once it has.
class KeyDirectory {
 public:
  using Keys = absl::flat_hash_map<KeyId, std::unique_ptr<StoredKey>>;

  explicit KeyDirectory(ShardContext& context) : context_(context) {}

  void Declare(int rank, const proto::Control& request, Instant now);
  void Fill(StoredKey& key, Block& block, const std::byte* value, Instant now);
  absl::Status DeclareCollective(const proto::Declare& collective);

  // Answers the declarations whose keys are now filled, or that rank 0 can no longer satisfy.
  void AnswerWaiters();
  void CheckStalls(Instant now);
  bool Waits(int rank) const {
    return std::any_of(waiters_.begin(), waiters_.end(),
                       [&](const Waiter& waiter) { return waiter.rank == rank; });
  }

  StoredKey* Find(KeyId id) {
    const auto found = keys_.find(id);
    return found == keys_.end() ? nullptr : found->second.get();
  }
  const Keys& keys() const { return keys_; }

 private:
  struct Waiter {
    int rank;
    std::uint64_t request;
    std::uint32_t epoch;
    KeySpec spec;
    Patience patience;
  };

  // Returns false if the waiter must wait on.
  bool TryAnswer(const Waiter& waiter);
  void Answer(int rank, std::uint64_t request, const StoredKey& key, const KeySpec& asked);

  ShardContext& context_;
  Keys keys_;
  std::list<Waiter> waiters_;
  std::optional<std::uint32_t> collective_epoch_;
};

}  // namespace kvstore
