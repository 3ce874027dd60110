#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "base/patience.h"
#include "node/lookout.h"
#include "protocol/job_map.h"
#include "scheduler/effects.h"
#include "scheduler/step_counts.h"
#include "scheduler/straggler.h"

namespace kvstore {

// The barriers behind Join and the collective calls, one at a time for each group of roles. The
// last meeting is kept, for a node that lost its answer and asks again.
class Meetings {
 public:
  // The references outlive this.
  Meetings(const proto::JobMap& map, SchedulerEffects& effects) : map_(map), effects_(effects) {}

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
  void Survey(Lookout& lookout, Instant now) const;

  // What a node remembers from an earlier scheduler.
  void Recall(const proto::Meeting& meeting);
  void ForgetRecalled() { groups_.clear(); }
  void AddLastTo(proto::Welcome& welcome) const;
  // Workers are between the two meetings of a call. A new one would disturb their work.
  bool CallIsOpen() const;

 private:
  struct Arrival {
    Peer peer;
    std::uint64_t request;
    proto::Barrier barrier;
  };
  struct Group {
    std::optional<proto::Meeting> last;
    std::map<NodeId, Arrival> arrivals;
    Patience patience;
    Straggler worker;
    Straggler server;

    bool closing() const { return last && last->result() == proto::Meeting::WORK; }
    std::uint32_t epoch() const { return last ? last->epoch() + 1 : 0; }
  };

  bool IsMissing(const Group& group, Role role, const proto::Seat& seat) const;
  bool AnyIsMissing(std::uint32_t roles, Group& group) const;
  std::vector<NodeId> Missing(std::uint32_t roles, const Group& group) const;
  proto::Meeting Conclude(std::uint32_t roles, const Group& group) const;
  void ConcludeWork(const Group& group, proto::Meeting& meeting) const;
  std::optional<Failure> CountSteps(const Group& group, proto::Meeting& meeting) const;
  void Answer(const Arrival& arrival, const Letter::Shared& meeting);

  const proto::JobMap& map_;
  SchedulerEffects& effects_;
  std::map<std::uint32_t, Group> groups_;
  StepCounts step_counts_{map_};
};

}  // namespace kvstore
