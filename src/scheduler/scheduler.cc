#include "scheduler/scheduler.h"

#include <random>
#include <utility>

#include "base/status.h"
#include "glog/logging.h"
#include "node/event_loop.h"
#include "node/listen.h"
#include "node/ticker.h"
#include "scheduler/coordinator.h"
#include "van/catalog.h"

namespace kvstore {
namespace {

std::uint64_t NewJobId() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

// Connects a Coordinator to the network, the clock and the log.
class Scheduler final : private EventLoop::Handler {
 public:
  Scheduler(const Config& config, std::unique_ptr<Van> van)
      : coordinator_(config, NewJobId(), Clock::now()) {
    loop_.AddVan(std::move(van));
  }

  absl::Status Run() {
    KV_RETURN_IF_ERROR(loop_.Run(*this));
    return coordinator_.outcome()->status;
  }

 private:
  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override {
    return coordinator_.OnMessage(from, message, now);
  }

  void OnLost(Peer peer, const absl::Status& reason, Instant now) override {
    coordinator_.OnLost(peer, std::string(reason.message()), now);
  }

  Instant OnTurn(Instant now) override {
    if (ticker_.Due(now)) coordinator_.OnTick(now);
    // Before the nodes hear of it, so that kvlaunch has this line when they exit. It reads it to
    // tell the first failure from those that followed.
    const std::optional<Failure>& outcome = coordinator_.outcome();
    if (outcome && outcome->culprit && !std::exchange(culprit_logged_, true)) {
      LOG(ERROR) << "job failed at " << Describe(*outcome->culprit) << ": ending the other nodes";
    }
    const Coordinator::Effects effects = coordinator_.TakeEffects();
    for (const std::string& warning : effects.warnings) LOG(WARNING) << warning;
    for (const auto& [peer, message] : effects.messages) loop_.Send(peer, message);
    if (coordinator_.MayExit(now)) loop_.Stop();
    return ticker_.next();
  }

  Coordinator coordinator_;
  EventLoop loop_;
  Ticker ticker_;
  bool culprit_logged_ = false;
};

}  // namespace

absl::Status RunScheduler(const Config& config) {
  std::unique_ptr<Van> van = MakeZmqVan();
  const absl::StatusOr<Listening> listening = Listen(*van, config);
  KV_RETURN_IF_ERROR(listening.status());
  LOG(INFO) << "scheduler listens at " << listening->bound << " for " << config.num_workers
            << " worker(s) and " << config.num_servers << " server(s)";
  return Scheduler(config, std::move(van)).Run();
}

}  // namespace kvstore
