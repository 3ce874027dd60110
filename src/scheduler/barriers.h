#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "base/progress_timer.h"
#include "node/stall_sampler.h"
#include "protocol/job_map.h"
#include "scheduler/effects.h"
#include "scheduler/step_counts.h"
#include "scheduler/straggler.h"

namespace kvstore {

// The barriers behind Join and the collective calls, one at a time for each group of roles. The
// last meeting is kept, for a node that lost its answer and asks again.
class Barriers {
 public:
  // The references outlive this.
  Barriers(const proto::JobMap& map, SchedulerEffects& effects) : map_(map), effects_(effects) {}

  absl::Status Arrive(NodeId node, Peer from, const proto::Control& request, Instant now);
  // The node has died.
  void Withdraw(NodeId node);
  // Answers the barriers that are complete under the map. Fails instead if the workers' steps show
  // that only some of them have made a call.
  std::optional<Failure> Release();
  StepCounts& step_counts() { return step_counts_; }

  void NoteProgress(NodeId node, Instant now);
  std::optional<Failure> CheckStalls(Duration timeout, Instant now);
  // Offers the waits to `lookout`.
  void Survey(StallSampler& stalls, Instant now) const;

  // What a node remembers from an earlier scheduler.
  void Recall(const proto::Barrier& barrier);
  void ForgetRecalled() { groups_.clear(); }
  void AddLastTo(proto::Welcome& welcome) const;
  // Workers are between the two meetings of a call. A new one would disturb their work.
  bool CallIsOpen() const;
  bool LoadIsUnfinished() const;

 private:
  struct Arrival {
    Peer peer;
    std::uint64_t request;
    proto::BarrierRequest barrier_request;
  };
  struct Group {
    std::optional<proto::Barrier> last;
    std::map<NodeId, Arrival> arrivals;
    ProgressTimer timer;
    Straggler worker;
    Straggler server;

    bool closing() const { return last && last->result() == proto::Barrier::WORK; }
    std::uint32_t epoch() const { return last ? last->epoch() + 1 : 0; }
  };

  bool IsMissing(const Group& group, Role role, const proto::NodeSlot& slot) const;
  bool AnyIsMissing(std::uint32_t roles, Group& group) const;
  std::vector<NodeId> Missing(std::uint32_t roles, const Group& group) const;
  proto::Barrier Conclude(std::uint32_t roles, const Group& group) const;
  void ConcludeWork(const Group& group, proto::Barrier& barrier) const;
  std::optional<Failure> CountSteps(const Group& group, proto::Barrier& barrier) const;
  void Answer(const Arrival& arrival, const Envelope::Shared& barrier);

  const proto::JobMap& map_;
  SchedulerEffects& effects_;
  std::map<std::uint32_t, Group> groups_;
  StepCounts step_counts_{map_};
};

}  // namespace kvstore
