#pragma once

#include <memory>
#include <string>
#include <utility>

#include "base/completion.h"
#include "node/host.h"
#include "scheduler/coordinator_base.h"

namespace kvstore {

// The scheduler's loop thread, which connects a coordinator to the network, the clock and the log.
// RunScheduler and the ps-lite layer each subclass it. The virtual functions run on that thread.
class SchedulerLoop : private EventLoop::Handler {
 public:
  // Blocks until the nodes have heard the job's outcome, or until Stop. Returns the job's failure,
  // or what the loop threw. Thread-safe.
  absl::Status AwaitEnd() { return ended_.Wait(); }

 protected:
  // `van` is listening already.
  SchedulerLoop(Host& host, std::unique_ptr<Van> van) : host_(host), loop_(host.clock()) {
    loop_.AddVan(std::move(van));
  }

  // The subclass must call Join before it destroys `coordinator`.
  void Start(CoordinatorBase& coordinator);
  void Stop() {
    loop_.mailbox()->Post([this] { loop_.Stop(); });
  }
  void Join() { thread_->Join(); }

  // What `kvctl status` gets.
  virtual absl::StatusOr<std::string> Report(Instant now) = 0;
  // The end of the log line "job failed at worker 1: ...".
  virtual std::string DescribeFailure(const Failure& failure) const = 0;
  virtual void Observe(const SchedulerEffects& /*effects*/, bool /*is_tick*/, Instant /*now*/) {}

  Host& host_;
  EventLoop loop_;

 private:
  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override;
  void OnLost(Peer peer, const absl::Status& reason, Instant now) override;
  Instant OnTurn(Instant now) override;

  CoordinatorBase* logic_ = nullptr;
  Ticker ticker_;
  bool failure_logged_ = false;
  Completion ended_;
  std::unique_ptr<Host::Thread> thread_;
};

}  // namespace kvstore
