#pragma once

#include <cstdint>
#include <utility>

#include "compat/ps/barriers.h"
#include "scheduler/coordinator_base.h"

namespace kvstore::pslite {

// What the scheduler of a ps-lite job does differently from a store's. Each node has state that
// nobody else has, so there is no failover, replacement or recovery: any death ends the job. The
// job succeeds when every node has left. SchedulerThread drives this on its loop thread.
class PsCoordinator final : public CoordinatorBase {
 public:
  // `config` outlives this. The scheduler's own program joins as a server, with `own_incarnation`.
  PsCoordinator(const Config& config, std::uint64_t job_id, proto::Pass pass,
                std::uint64_t own_incarnation, Instant now)
      : CoordinatorBase(config, /*term=*/0, std::move(pass), now),
        own_incarnation_(own_incarnation) {
    job_.map.set_job_id(job_id);
  }

 private:
  void OnHello(Peer from, const proto::Control& request, Instant now) override;
  absl::Status CheckHello(const proto::Hello& hello, Instant now) override;
  void OnConnected(Instant now) override;
  absl::Status OnNodeMessage(Entry& node, Peer from, const proto::Control& message,
                             Instant now) override;
  void RunChecks(Instant now) override;

  bool HasLeft(const proto::Node& process) const;
  void Start(Entry& own_program, Instant now);
  void OnGoodbye(const Entry& node, Instant now);
  void CheckNode(const Entry& node, Instant now);
  void CheckEnding(Instant now);

  const std::uint64_t own_incarnation_;
  PsBarriers barriers_{job_.config, job_.effects};
  // The deadline of the nodes that stay after the last worker has left.
  ProgressTimer ending_;
};

}  // namespace kvstore::pslite
