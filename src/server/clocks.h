#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "protocol/control.pb.h"

namespace kvstore {

// The vector clock of one block in dist_ssp. It counts each rank's turns, which are its pushes and
// skips, and restarts at every barrier so that a worker with less data does not hold the others
// back for ever. Primary and Follower advance it on the lane's thread.
//
// A step of a worker's program must be the same turn at every block. Otherwise two workers can each
// be ahead at some block, and wait for each other.
class Clocks {
 public:
  Clocks() = default;
  explicit Clocks(const proto::Clocks& clocks)
      : epoch_(clocks.epoch()), ranks_(std::min(clocks.ticks_size(), clocks.forgiven_size())) {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank)
      ranks_[rank] = {clocks.ticks(rank), clocks.forgiven(rank)};
  }
  proto::Clocks ToProto() const {
    proto::Clocks clocks;
    clocks.set_epoch(epoch_);
    for (const Clock& clock : ranks_) {
      clocks.add_ticks(clock.turns);
      clocks.add_forgiven(clock.forgiven);
    }
    return clocks;
  }

  // The clocks of the `vacant` ranks, whose workers are dead, advance too. Otherwise everyone would
  // wait for a replacement to catch up.
  void Tick(std::uint32_t epoch, int rank, std::span<const int> vacant) {
    const std::uint64_t now = ++At(epoch, rank).turns;
    for (const int other : vacant) {
      Clock& clock = At(epoch, other);
      clock.forgiven = std::max(clock.turns + clock.forgiven, now) - clock.turns;
    }
  }

  // Whether some of the rank's last `turns` were counted in an earlier epoch.
  bool NeedsRecount(std::uint32_t epoch, int rank, std::uint64_t turns) const {
    return epoch >= epoch_ && TurnsOf(epoch, rank) < turns;
  }
  void Recount(std::uint32_t epoch, int rank, std::uint64_t turns) {
    At(epoch, rank).turns = turns;
  }

  std::uint64_t TurnsOf(std::uint32_t epoch, int rank) const { return Of(epoch, rank).turns; }
  // The rank's clock as other workers' pulls see it.
  std::uint64_t ProgressOf(std::uint32_t epoch, int rank) const {
    const Clock clock = Of(epoch, rank);
    return clock.turns + clock.forgiven;
  }

 private:
  struct Clock {
    std::uint64_t turns = 0;
    // Turns that passed while the rank was vacant. Blocks can disagree on them, so they only ever
    // end a wait.
    std::uint64_t forgiven = 0;
  };

  Clock Of(std::uint32_t epoch, int rank) const {
    return epoch == epoch_ && rank < std::ssize(ranks_) ? ranks_[rank] : Clock{};
  }
  Clock& At(std::uint32_t epoch, int rank) {
    if (epoch > epoch_) ranks_.clear();
    epoch_ = std::max(epoch_, epoch);
    if (rank >= std::ssize(ranks_)) ranks_.resize(rank + 1);
    return ranks_[rank];
  }

  std::uint32_t epoch_ = 0;
  std::vector<Clock> ranks_;
};

}  // namespace kvstore
