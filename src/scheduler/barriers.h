#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "node/stall_sampler.h"
#include "protocol/job_map.h"
#include "scheduler/barrier_table.h"
#include "scheduler/slot_scanner.h"
#include "scheduler/step_counts.h"

namespace kvstore {

// The barriers behind a store's Join and collective calls, which only workers reach. It decides
// whom a barrier waits for under the current map, and what its result is. Coordinator calls it, and
// Monitor and Rebalancer read it, on the scheduler's loop thread.
class Barriers : public BarrierTable {
 public:
  // The references outlive this.
  Barriers(const proto::JobMap& map, SchedulerEffects& effects)
      : BarrierTable(effects), map_(map) {}

  absl::Status Arrive(NodeId node, Peer from, const proto::Control& request, Instant now);
  // Answers the open barrier if it is complete under the map. Fails instead if the workers' steps
  // show that only some of them have made a call.
  std::optional<Failure> Release();
  StepCounts& step_counts() { return step_counts_; }

  std::optional<Failure> CheckStalls(Duration timeout, Instant now);
  // Offers the open barrier's wait to `stalls`, for the status page.
  void Survey(StallSampler& stalls, Instant now) const;

  // Whether workers are between the two barriers of a call. A new worker would disturb their work.
  bool CallIsOpen() const { return group_.closing(); }
  bool LoadIsUnfinished() const { return group_.last && group_.last->load_attempts() > 0; }

 private:
  static constexpr auto kWorkers = static_cast<std::uint32_t>(Role::kWorker);

  bool IsMissing(const proto::NodeSlot& worker) const;
  std::vector<int> MissingRanks() const;
  proto::Barrier Conclude() const;
  void ConcludeWork(proto::Barrier& barrier) const;

  const proto::JobMap& map_;
  Group& group_ = groups_[kWorkers];
  SlotScanner workers_;
  StepCounts step_counts_{map_};
};

}  // namespace kvstore
