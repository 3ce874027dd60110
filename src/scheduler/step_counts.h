#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "protocol/job_map.h"

namespace kvstore {

// Tells a collective call that only some workers make, as under `if (rank == 0)`, from one that a
// worker makes early because its data has run out. Both let the others train on, so the difference
// shows only when they close: by how many steps each has taken since the workers last met.
//
// The counts at that meeting travel in each proto::Barrier, so a restarted scheduler has them too.
// `last` is always the workers' latest meeting, or an empty one.
class StepCounts {
 public:
  // What each worker has asked of a meeting, by rank.
  using Calls = std::map<int, const proto::BarrierRequest*>;

  // `map` outlives this.
  explicit StepCounts(const proto::JobMap& map) : map_(map) {}

  void NoteSteps(int rank, std::uint64_t steps) { latest_[rank] = steps; }
  void NoteClosed(int rank, std::uint64_t steps) { final_[rank] = steps; }

  // Records the counts in `meeting`, whose result is known. Fails if the call must not go ahead.
  std::optional<Failure> Conclude(const proto::Barrier& last, const Calls& calls,
                                  proto::Barrier& barrier) const;
  // Fails if a worker sat out the others' last steps in a call, and now takes its own without them.
  std::optional<Failure> CheckNobodyTrainsOnAlone(const proto::Barrier& last) const;

 private:
  std::vector<int> ClosedAhead(const proto::Barrier& last, const Calls& calls) const;
  std::optional<Failure> CheckPeriodicSave(const proto::Barrier& last, const Calls& calls) const;
  void NoteWhoIsBehind(const proto::Barrier& last, const Calls& calls) const;
  void Record(const Calls& calls, proto::Barrier& barrier) const;

  const proto::JobMap& map_;
  // By rank: the count that a worker last reported, and the one with which it closed.
  std::map<int, std::uint64_t> latest_;
  std::map<int, std::uint64_t> final_;
  // Those who came to a meeting with fewer steps than others, which have taken none since. They may
  // have drawn level by skipping, as the PyTorch wrapper does. A restarted scheduler starts anew.
  mutable std::set<int> behind_;
};

}  // namespace kvstore
