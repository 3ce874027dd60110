#include "scheduler/scheduler.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <utility>

#include "base/completion.h"
#include "base/interruption.h"
#include "base/status.h"
#include "glog/logging.h"
#include "node/event_loop.h"
#include "node/guarded_van.h"
#include "node/listen.h"
#include "node/ticker.h"
#include "scheduler/coordinator.h"
#include "scheduler/report.h"
#include "status/page.h"

namespace kvstore {
namespace {

// Also how long a request for the page can delay the exit.
constexpr Duration kTimeToReport = std::chrono::seconds(1);

// Connects a Coordinator to the network, the clock and the log.
class Scheduler final : private EventLoop::Handler {
 public:
  Scheduler(const Config& config, Host& host, std::unique_ptr<Van> van)
      : config_(config),
        host_(host),
        loop_(host.clock()),
        coordinator_(config, host.Random(), host.CalendarMicroseconds(), loop_.Now(),
                     IssuePass(config)) {
    loop_.AddVan(std::move(van));
  }

  absl::Status Run() {
    const absl::StatusOr<std::unique_ptr<StatusPage>> page = OpenStatusPage();
    KV_RETURN_IF_ERROR(page.status());
    Completion ended;
    const auto thread =
        host_.Run(loop_, *this, [&](absl::Status thrown) { ended.Finish(std::move(thrown)); });
    const Interruption::Guard stop([this] { loop_.mailbox()->Post([this] { loop_.Stop(); }); });
    const absl::Status thrown = ended.Wait();
    thread->Join();
    KV_RETURN_IF_ERROR(thrown);
    return coordinator_.outcome() ? coordinator_.outcome()->status : Interruption::Status();
  }

 private:
  absl::StatusOr<std::unique_ptr<StatusPage>> OpenStatusPage() {
    if (!config_.status_page) return nullptr;
    auto page = StatusPage::Open(*config_.status_page, [this] { return AskLoopForReport(); });
    if (page.ok()) {
      // kvlaunch reads this line.
      LOG(INFO) << "the status page is at " << (*page)->Url(config_.scheduler.host) << " on "
                << host_.Name();
    } else if (config_.status_page->port == 0) {
      LOG(WARNING) << "there is no status page: " << page.status().message();
      return nullptr;
    }
    return page;
  }

  // On the page's thread.
  std::optional<std::string> AskLoopForReport() {
    const auto report = std::make_shared<std::promise<std::string>>();
    std::future<std::string> written = report->get_future();
    loop_.mailbox()->Post([this, report] { report->set_value(Report(loop_.Now())); });
    if (written.wait_for(kTimeToReport) != std::future_status::ready) return std::nullopt;
    return written.get();
  }

  std::string Report(Instant now) {
    return WriteReport(config_, coordinator_, monitor_,
                       {host_.Name(), getpid(), host_.ResidentBytes(), now,
                        static_cast<double>(host_.CalendarMicroseconds()) / 1e6});
  }

  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override {
    if (!message.has_status()) return coordinator_.OnMessage(from, message, now);
    proto::Control reply = ReplyTo(message.request_id());
    reply.set_report(Report(now));
    loop_.Send(from, reply);
    return absl::OkStatus();
  }

  void OnLost(Peer peer, const absl::Status& reason, Instant now) override {
    coordinator_.OnLost(peer, std::string(reason.message()), now);
  }

  Instant OnTurn(Instant now) override {
    const bool tick = ticker_.Due(now);
    if (tick || now >= coordinator_.next_deadline()) coordinator_.OnTick(now);
    if (tick) monitor_.OnTick(now);
    // Before the nodes hear of it, so that kvlaunch has this line when they exit. It reads it to
    // tell the first failure from those that followed.
    const std::optional<Failure>& outcome = coordinator_.outcome();
    if (outcome && !outcome->status.ok() && !std::exchange(failure_logged_, true)) {
      const std::string where = outcome->culprit ? " at " + Describe(*outcome->culprit) : "";
      LOG(ERROR) << "job failed" << where << ": ending the other nodes";
    }
    const SchedulerEffects effects = coordinator_.TakeEffects();
    for (const std::string& warning : effects.warnings) {
      LOG(WARNING) << warning;
      monitor_.NoteEvent({now, /*warns=*/true, warning});
    }
    for (const std::string& notices : effects.notices) {
      LOG(INFO) << notices;
      monitor_.NoteEvent({now, /*warns=*/false, notices});
    }
    for (const Envelope& envelope : effects.messages) loop_.Send(envelope.to, envelope.Encoded());
    if (coordinator_.MayExit(now)) loop_.Stop();
    return std::min(ticker_.next(), coordinator_.next_deadline());
  }

  const Config& config_;
  Host& host_;
  EventLoop loop_;
  Coordinator coordinator_;
  Monitor monitor_{coordinator_};
  Ticker ticker_;
  bool failure_logged_ = false;
};

}  // namespace

absl::Status RunScheduler(const Config& config, Host& host) {
  std::unique_ptr<Van> van = host.MakeControlVan(config.secret);
  const absl::StatusOr<Listening> listening = Listen(*van, config);
  KV_RETURN_IF_ERROR(listening.status());
  LOG(INFO) << "scheduler listens at " << listening->bound << " for " << config.num_workers
            << " worker(s) and " << config.num_servers << " server(s)";
  return Scheduler(config, host, std::move(van)).Run();
}

}  // namespace kvstore
