#pragma once

#include <optional>

#include "base/time.h"
#include "protocol/job_map.h"
#include "scheduler/effects.h"
#include "scheduler/layout.h"

namespace kvstore {

// Logs how long each stage takes when the servers change: promotion, rebuilding and balancing.
// Rebalancer calls it on the scheduler's loop thread.
class RepairLog {
 public:
  // The references outlive this.
  RepairLog(const proto::JobMap& map, SchedulerEffects& effects) : map_(map), effects_(effects) {}

  // The next map is the first without some dead servers.
  void NoteLoss(int promoted, Instant now);
  // A server has come, or is to be drained.
  void NoteChange(Instant now);
  // Every server has this map or a newer one.
  void NoteAdopted(MapVersion version, Instant now);
  // The shards have taken a step, or have reached their places.
  void NoteMove(bool at_goal, const Move& move, Instant now);

 private:
  struct Promoting {
    std::uint64_t map_number;
    int shards;
    Instant since;
  };

  const proto::JobMap& map_;
  SchedulerEffects& effects_;
  std::optional<Promoting> promoting_;
  std::optional<Instant> rebuilding_since_;
  std::optional<Instant> balancing_since_;
};

}  // namespace kvstore
