#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "base/progress_timer.h"
#include "protocol/job_map.h"
#include "scheduler/node_table.h"
#include "scheduler/straggler.h"

namespace kvstore {

// What a restarted scheduler learns from the nodes. It changes nothing until it has heard from
// every node of the newest map, or has given up on it: one that it has not heard may have a newer
// map, by which a backup is no longer whole.
class Recovery {
 public:
  explicit Recovery(Instant now) : timer_(now) {}

  // Fails if the map is malformed or another job's.
  absl::Status Hear(std::uint64_t incarnation, const proto::JobMap& map);

  bool HeardAll(NodeTable& nodes);
  Duration waited(Instant now) const { return timer_.waited(now); }
  ProgressTimer& timer() { return timer_; }

  // Whether the map is of a job that began after this one.
  bool IsSupersededBy(const proto::JobMap& map) const;
  // A node has no memory of its seat if the scheduler died before its welcome.
  bool HasSlotFor(const NodeTable::Entry& node) const;
  // Why the job could not go on with the nodes that have come, or may not be the one that is meant.
  std::optional<std::string> FindDoubt(NodeTable& nodes) const;

  // The first failure that a node has reported meanwhile.
  void NoteFailure(Failure failure);
  const std::optional<Failure>& failure() const { return failure_; }
  void set_pass(proto::Pass pass) { pass_ = std::move(pass); }
  const proto::Pass& pass() const { return pass_; }

  const proto::JobMap& newest() const { return newest_->proto(); }
  // Whether every node that stays in the job has a map that the newest follows.
  absl::Status CheckLineage() const;
  // Only workers remember meetings. Without one, a replacement could repeat a collective call
  // alone.
  absl::Status CheckBarriersAreKnown(NodeTable& nodes) const;

 private:
  ProgressTimer timer_;
  std::optional<Failure> failure_;
  proto::Pass pass_;
  std::shared_ptr<const JobMap> newest_;
  std::map<std::uint64_t, std::shared_ptr<const JobMap>> by_incarnation_;
  Straggler server_;
  Straggler worker_;
};

// Whether a server has had this worker's goodbye.
bool SaidGoodbye(const NodeTable& nodes, std::uint64_t incarnation);
// The steps that it had taken then.
std::optional<std::uint64_t> StepsAtGoodbye(const NodeTable& nodes, std::uint64_t incarnation);

absl::Status OfAnotherJob();

}  // namespace kvstore
