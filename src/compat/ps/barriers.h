#pragma once

#include <optional>
#include <set>
#include <string>

#include "scheduler/barrier_table.h"

namespace kvstore::pslite {

inline constexpr const char* kFinalizeTag = "Finalize";

// ps-lite's rule for barriers: a node's Nth call for a group matches the others' Nth, whether it
// came from Start, Barrier or Finalize, and a barrier needs every node of its group, even one that
// has left. PsCoordinator calls this on the scheduler's loop thread.
class PsBarriers : public BarrierTable {
 public:
  // The references outlive this.
  PsBarriers(const Config& config, SchedulerEffects& effects)
      : BarrierTable(effects), config_(config) {}

  absl::Status Arrive(NodeId node, Peer from, const proto::Control& request, Instant now);
  // Returns false if the node had left already.
  bool NoteDeparture(int id) { return departed_.insert(id).second; }
  bool AllHaveDeparted() const;
  // Fails for a barrier that cannot fill, or whose missing nodes have long done nothing.
  std::optional<Failure> CheckStalls(Instant now);

 private:
  std::string DescribeStall(const Group& group, const std::set<int>& missing, Instant now) const;
  static std::string DescribeCall(const Group& group);

  const Config& config_;
  std::set<int> departed_;
};

}  // namespace kvstore::pslite
