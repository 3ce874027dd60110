#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "node/rule_cache.h"
#include "protocol/batch.h"
#include "server/key_directory.h"
#include "server/shard_context.h"

namespace kvstore {

// A server's logic, with no I/O and no clock: workers' messages and the time go in, effects come
// out. It runs rounds, applies updates and answers pulls.
//
// A gradient that must wait for its round is left where the van put it for a moment, because the
// other workers' are usually close behind and can then be summed with no copy. After that it is
// parked: copied out, and its credit given back. Credit that waited for the round instead would
// deadlock workers that push keys in different orders.
class ShardStore {
 public:
  static constexpr Duration kGraceBeforeParking = std::chrono::milliseconds(10);

  ShardStore(ShardOptions options, const Registry& registry);

  // A status that is not OK says why the message was dropped, whole and with no effect.
  absl::Status OnBatch(int rank, Batch batch, Instant now);
  absl::Status OnControl(int rank, const proto::Control& message, Instant now);

  // Reused memory for a body that is too large for a van to lend, as an unsplit key's can be.
  Buffer Place(std::string_view header, std::size_t size);

  // Parks the gradients whose grace has passed. Returns when the next one's will.
  std::optional<Instant> Park(Instant now);
  // Also tells the workers that wait here that this server is not the one that is stuck.
  void CheckStalls(Instant now);

  // Moves replies that were waiting for company into the effects.
  void Flush();
  // The caller empties them.
  ShardEffects& effects() { return context_.effects; }

 private:
  struct Target {
    StoredKey* key;
    Block* block;
  };
  // A contribution within its grace; stale if the block's round has closed since.
  struct Unparked {
    Instant until;
    KeyId key;
    std::uint32_t block;
    std::uint32_t epoch;
    std::uint64_t round;
    std::size_t index;
  };
  // How one worker stands to the others.
  struct Pace {
    // Its contributions to open rounds, and how many of those are within their grace.
    std::size_t waiting = 0;
    std::size_t unparked = 0;
    // It has outstayed a grace, and gets no other until one of its rounds has closed.
    bool ahead = false;
  };
  using Settings = std::vector<std::shared_ptr<const BoundSettings>>;

  absl::StatusOr<Target> Check(int rank, const Record& record, const Settings& settings);
  bool IsSynchronous(const StoredKey& key) const;

  void Contribute(Target target, Contribution contribution, Instant now);
  void CloseIfComplete(Target target);
  void CloseCompleteRounds(StoredKey& key);
  void WarnIfSettingsDiffer(const StoredKey& key, const Contribution& first,
                            const Contribution& other);
  void ApplyAtOnce(Target target, const Contribution& push, std::uint64_t stamp);
  bool Update(Target target, const Rule& rule, Gradients gradients);
  void Park(Contribution& contribution);
  void EndGrace(Contribution& contribution);
  void Reply(const Block& block, const Contribution& request);
  BatchWriter& WriterTo(int rank);

  void OnCheckSettings(int rank, const proto::Control& request);
  void CheckRoundStalls(Instant now);

  ShardContext context_;
  KeyDirectory directory_;
  RuleCache rules_;
  std::vector<BatchWriter> writers_;
  std::vector<int> unflushed_;
  std::deque<Unparked> unparked_;
  std::vector<Pace> paces_;
  // How many workers have unparked gradients. If all do, they are waiting for each other.
  int workers_unparked_ = 0;
  Instant next_keep_alive_;
  std::uint64_t newest_stamp_ = 0;
  bool warned_of_settings_ = false;
};

}  // namespace kvstore
