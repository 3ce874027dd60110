#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "server/primary.h"

namespace kvstore {

// Gathers synchronous pushes into rounds, and hands each round to the Primary when it is complete.
// ShardStore calls it on the lane's thread.
//
// A gradient that must wait for its round stays in the van's buffer for the park delay, because the
// other workers' are usually close behind and can then be summed with no copy. After that it is
// parked: copied out, and its credit given back. Credit that waited for the round instead would
// deadlock workers that push keys in different orders.
//
// The park delay grows with the time between rounds. On a slow link a short one would let the
// leading worker run free, and it would take its share of the link from those that the rounds wait
// for.
class Rounds {
 public:
  static constexpr Duration kShortestParkDelay = std::chrono::milliseconds(10);
  static constexpr Duration kLongestParkDelay = std::chrono::milliseconds(200);

  Rounds(ShardContext& context, KeyDirectory& directory, Primary& primary)
      : context_(context),
        directory_(directory),
        primary_(primary),
        paces_(context.num_workers()) {}

  void Contribute(Target target, Contribution contribution, Instant now);
  // Call this when a worker need no longer be waited for.
  void CloseCompleteRounds(StoredKey& key, Instant now);
  // After a new map or a lost session: drops what came on connections that are gone, and refuses
  // what is for blocks that this server no longer leads. Workers that live send those again.
  void Review(Instant now);

  // Parks the gradients whose delay has passed. Returns when the next is due.
  std::optional<Instant> Park(Instant now);
  void CheckStalls(Instant now);
  bool Waits(int rank) const { return paces_[rank].waiting > 0; }

 private:
  // A contribution that waits in the van's buffer. It may have been applied or parked since.
  struct Unparked {
    Instant since;
    KeyId key;
    std::uint32_t block;
    int rank;
    std::uint64_t id;
  };
  // How far one worker is ahead of the others.
  struct Pace {
    // Its contributions to open rounds, and how many of those are not parked yet.
    std::size_t waiting = 0;
    std::size_t unparked = 0;
    // One of its gradients has outlasted the delay, so the rest are parked at once until one of its
    // rounds closes.
    bool ahead = false;
  };

  void CloseIfComplete(Target target, Instant now);
  Round::Contributions Close(Target target);
  void ForgetUnparked(Contribution& contribution);
  Stall DescribeStall(StoredKey& key, const std::string& waited);

  ShardContext& context_;
  KeyDirectory& directory_;
  Primary& primary_;
  std::deque<Unparked> unparked_;
  std::uint64_t last_unparked_id_ = 0;
  Instant last_close_;
  // A moving average.
  Duration between_closes_{};
  std::vector<Pace> paces_;
  // How many workers have unparked gradients. If all do, they are waiting for each other.
  int workers_unparked_ = 0;
};

}  // namespace kvstore
