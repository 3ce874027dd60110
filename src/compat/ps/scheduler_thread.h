#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "compat/ps/ps_coordinator.h"
#include "node/guarded_van.h"
#include "scheduler/scheduler_loop.h"

namespace kvstore::pslite {

// Runs a PsCoordinator on a thread of its own, beside the program that has the scheduler's role.
// That process's Session owns it.
class SchedulerThread final : public SchedulerLoop {
 public:
  // `config` outlives this, and `van` is listening already.
  SchedulerThread(const Config& config, std::unique_ptr<Van> van, std::uint64_t own_incarnation)
      : SchedulerLoop(ThisMachine(), std::move(van)),
        coordinator_(config, host_.Random(), IssuePass(config), own_incarnation, loop_.Now()) {
    Start(coordinator_);
  }

  ~SchedulerThread() override {
    Stop();
    Join();
  }

 private:
  absl::StatusOr<std::string> Report(Instant /*now*/) override {
    return absl::FailedPreconditionError(
        "the job is a ps-lite program's, which keeps no status. Look at the nodes' logs.");
  }

  // The program may never print the failure, so the log has it in full.
  std::string DescribeFailure(const Failure& failure) const override {
    return std::string(failure.status.message());
  }

  PsCoordinator coordinator_;
};

}  // namespace kvstore::pslite
