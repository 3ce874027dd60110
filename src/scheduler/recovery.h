#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/failure_detector.h"
#include "scheduler/map_publisher.h"

namespace kvstore {

// Rebuilds a restarted scheduler's state from the maps that the nodes remember. The job resumes
// only when every node of the newest map has been heard or given up on, since an unheard node may
// have a newer map in which a backup is stale. Coordinator calls it on the scheduler's loop thread.
class Recovery {
 public:
  Recovery(JobState& job, Instant now) : job_(job), timer_(now) {}

  // Fails if the map is malformed or another job's.
  absl::Status AddMap(std::uint64_t incarnation, const proto::JobMap& map);
  // Keeps the first failure that a returning node reports, for FindObstacle.
  void NoteFailure(const Failure& failure) { failure_ = failure_.value_or(failure); }
  void set_pass(proto::Pass pass) { pass_ = std::move(pass); }

  bool HeardAll();
  // Whether to give up on the nodes that have not come. Warns while it waits.
  bool HasWaitedEnough(Instant now);
  // Why the job cannot be resumed, if it cannot.
  std::optional<Failure> FindObstacle() const;
  // Makes the newest map the job's, and gives the nodes their slots back. Returns the absent ones.
  absl::StatusOr<std::vector<Death>> Resume(MapPublisher& maps, Instant now);

  // Whether `map` is of a job that began after the one being recovered.
  bool IsSupersededBy(const proto::JobMap& map) const;
  // Whether all the nodes of a new job have come. If so, drops the new nodes that do not fit it.
  bool YieldToNewJob(Instant now);
  void RefuseReturningNodes();

 private:
  const proto::JobMap& newest() const { return newest_->proto(); }
  // A node does not remember its slot if the scheduler died before welcoming it.
  bool HasSlotFor(const NodeTable::Entry& node) const;
  // Why the job could not go on with the nodes that have come, or may not be the one that is meant.
  std::optional<std::string> FindDoubt() const;
  // Checks that the newest map follows the map of every node that stays in the job.
  absl::Status CheckLineage() const;
  // Only workers remember barriers. If none is left, a replacement could repeat a collective call.
  absl::Status CheckBarriersAreKnown() const;

  JobState& job_;
  NodeTable& nodes_ = job_.nodes;
  ProgressTimer timer_;
  std::optional<Failure> failure_;
  proto::Pass pass_;
  std::shared_ptr<const JobMap> newest_;
  std::map<std::uint64_t, std::shared_ptr<const JobMap>> by_incarnation_;
  SlotScanner servers_;
  SlotScanner workers_;
};

absl::Status OfAnotherJob();

}  // namespace kvstore
