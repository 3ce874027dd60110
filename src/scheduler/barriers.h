#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "node/stall_sampler.h"
#include "protocol/job_map.h"
#include "scheduler/barrier_table.h"
#include "scheduler/step_counts.h"

namespace kvstore {

// The barriers behind a store's Join and collective calls. It decides whom a barrier waits for
// under the current map, and what its result is. Coordinator calls it, and Monitor and Rebalancer
// read it, on the scheduler's loop thread.
class Barriers : public BarrierTable {
 public:
  // The references outlive this.
  Barriers(const proto::JobMap& map, SchedulerEffects& effects)
      : BarrierTable(effects), map_(map) {}

  absl::Status Arrive(NodeId node, Peer from, const proto::Control& request, Instant now);
  // Answers the barriers that are complete under the map. Fails instead if the workers' steps show
  // that only some of them have made a call.
  std::optional<Failure> Release();
  StepCounts& step_counts() { return step_counts_; }

  std::optional<Failure> CheckStalls(Duration timeout, Instant now);
  // Offers each open barrier's wait to `stalls`, for the status page.
  void Survey(StallSampler& stalls, Instant now) const;

  // Whether workers are between the two barriers of a call. A new worker would disturb their work.
  bool CallIsOpen() const;
  bool LoadIsUnfinished() const;

 private:
  bool IsMissing(const Group& group, Role role, const proto::NodeSlot& slot) const;
  bool AnyIsMissing(std::uint32_t roles, Group& group) const;
  std::vector<NodeId> Missing(std::uint32_t roles, const Group& group) const;
  proto::Barrier Conclude(std::uint32_t roles, const Group& group) const;
  void ConcludeWork(const Group& group, proto::Barrier& barrier) const;
  std::optional<Failure> CountSteps(const Group& group, proto::Barrier& barrier);

  const proto::JobMap& map_;
  StepCounts step_counts_{map_};
};

}  // namespace kvstore
