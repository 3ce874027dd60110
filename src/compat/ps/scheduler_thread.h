#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "base/completion.h"
#include "compat/ps/director.h"
#include "glog/logging.h"
#include "node/guarded_van.h"
#include "node/host.h"
#include "node/ticker.h"

namespace kvstore::pslite {

// Connects a Director to the network, the clock and the log, beside the scheduler's own program.
class SchedulerThread final : private EventLoop::Handler {
 public:
  // `config` outlives this, and `van` is listening already.
  SchedulerThread(const Config& config, std::unique_ptr<Van> van, std::uint64_t own_incarnation)
      : loop_(ThisMachine().clock()),
        director_(config, ThisMachine().Random(), IssuePass(config), own_incarnation, loop_.Now()) {
    loop_.AddVan(std::move(van));
    thread_ = ThisMachine().Run(loop_, *this, [this](absl::Status outcome) {
      if (director_.outcome()) outcome.Update(director_.outcome()->status);
      ended_.Finish(std::move(outcome));
    });
  }

  ~SchedulerThread() override {
    loop_.mailbox()->Post([this] { loop_.Stop(); });
    thread_->Join();
  }

  // Returns the job's outcome, once the nodes have heard it. Thread-safe.
  absl::Status AwaitEnd() { return ended_.Wait(); }

 private:
  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override {
    return director_.OnMessage(from, message, now);
  }

  void OnLost(Peer peer, const absl::Status& reason, Instant now) override {
    director_.OnLost(peer, std::string(reason.message()), now);
  }

  Instant OnTurn(Instant now) override {
    if (ticker_.Due(now)) director_.OnTick(now);
    // kvlaunch reads this line, and must have it before the nodes exit: then it restarts none.
    const std::optional<Failure>& outcome = director_.outcome();
    if (outcome && !outcome->status.ok() && !std::exchange(failure_logged_, true)) {
      LOG(ERROR) << "job failed" << (outcome->culprit ? " at " + Describe(*outcome->culprit) : "")
                 << ": " << outcome->status.message();
    }
    const SchedulerEffects effects = director_.TakeEffects();
    for (const std::string& warning : effects.warnings) LOG(WARNING) << warning;
    for (const auto& envelope : effects.messages) loop_.Send(envelope.to, envelope.Encoded());
    if (director_.MayExit(now)) loop_.Stop();
    return ticker_.next();
  }

  EventLoop loop_;
  Director director_;
  Ticker ticker_;
  bool failure_logged_ = false;
  Completion ended_;
  std::unique_ptr<Host::Thread> thread_;
};

}  // namespace kvstore::pslite
