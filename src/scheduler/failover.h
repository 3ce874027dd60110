#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "scheduler/failure_detector.h"
#include "scheduler/rebalancer.h"
#include "scheduler/unreachable_reports.h"

namespace kvstore {

// Takes dead nodes out of the map: it promotes a dead server's backups, applies the worker policy
// to a dead worker, and ends the job if that cannot go on. Coordinator calls it on the scheduler's
// loop thread, and publishes the map afterwards.
class Failover {
 public:
  Failover(JobState& job, JobEnd& end, Rebalancer& rebalancer)
      : job_(job), end_(end), rebalancer_(rebalancer) {}

  // Whether every worker has closed its store, even if only the servers have heard that.
  bool WorkersHaveClosed() const;
  void RemoveFromMap(const std::vector<Death>& deaths, Instant now);
  // Keeps the deadline of each dead worker's replacement.
  void CheckVacancies(Instant now);

  UnreachableReports& unreachable() { return unreachable_; }
  // When live nodes cannot reach each other, returns one that the job can do without, to be treated
  // as dead. Ends the job if there is none.
  std::optional<Death> ResolveUnreachable(Instant now);

 private:
  void RemoveWorker(const Death& death, Instant now);
  void RemoveServers(const std::vector<Death>& deaths, Instant now);
  std::set<ServerId> SettledServers() const;

  JobState& job_;
  JobEnd& end_;
  Rebalancer& rebalancer_;
  proto::JobMap& map_ = job_.map;
  UnreachableReports unreachable_;
  // By rank: how long the job has waited for a dead worker's replacement.
  std::map<int, ProgressTimer> vacancies_;
};

}  // namespace kvstore
