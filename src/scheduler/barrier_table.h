#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "base/progress_timer.h"
#include "protocol/control.h"
#include "scheduler/effects.h"

namespace kvstore {

// Records who has reached the open barrier of each group, where a group is a bit mask of roles. It
// keeps each group's last result, for a node that lost its answer and asks again. A subclass
// decides when a barrier is complete. Coordinators call it on the scheduler's loop thread.
class BarrierTable {
 public:
  // The node has died.
  void Withdraw(NodeId node);
  // The node is working, which extends the deadlines of the barriers that wait for it.
  void NoteProgress(NodeId node, Instant now);

  // Takes a result that a node remembers from an earlier scheduler.
  void Recall(const proto::Barrier& barrier);
  void ForgetRecalled();
  void AddLastTo(proto::Welcome& welcome) const;

 protected:
  struct Arrival {
    Peer peer;
    std::uint64_t request;
    proto::BarrierRequest call;
  };
  struct Group {
    std::optional<proto::Barrier> last;
    std::map<NodeId, Arrival> arrivals;
    ProgressTimer timer;

    // Whether the open barrier is the second of a collective call that has two.
    bool closing() const { return last && last->result() == proto::Barrier::WORK; }
    std::uint32_t epoch() const { return last ? last->epoch() + 1 : 0; }
  };

  // `effects` outlives this.
  explicit BarrierTable(SchedulerEffects& effects) : effects_(effects) {}

  // Fails with kInternal if the node is ahead of the scheduler.
  absl::Status Record(NodeId node, Peer from, const proto::Control& request, Instant now);
  // Answers all who have arrived with `result`, and opens the group's next barrier.
  void Pass(Group& group, proto::Barrier result);

  SchedulerEffects& effects_;
  // No entry is ever erased, so a subclass may keep a reference to one.
  std::map<std::uint32_t, Group> groups_;
};

}  // namespace kvstore
