#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/completion.h"
#include "base/config.h"
#include "base/patience.h"
#include "node/event_loop.h"
#include "node/ticker.h"
#include "protocol/control.h"

namespace kvstore {

// A server's or worker's tie to the scheduler: joining, heartbeats, barriers and the job's end.
// It has its own thread and connection, so that a long step or transfer never looks like a death.
// Thread-safe.
class Member final : private EventLoop::Handler {
 public:
  explicit Member(Config config);
  // Without Leave or the job's end, this looks to the others like a death.
  ~Member() override;

  // Blocks until every node has joined. `hello` needs only what is particular to the role.
  absl::StatusOr<proto::Job> Join(proto::Hello hello);

  // Blocks until all nodes of the roles in `group` have called it or left.
  absl::StatusOr<proto::Meeting> Barrier(std::uint32_t group, const std::string& tag);

  // Tells a barrier that waits for this node that it is still working.
  void NoteProgress() { progress_.fetch_add(1, std::memory_order_relaxed); }

  // Asks the scheduler to end the job. Its verdict, which is the first failure that it heard of,
  // arrives through ended(): so all nodes give one cause, and not each other's exits.
  void Report(Failure failure);
  // The same for a broken connection, after a pause in which the real cause can be heard first.
  void ReportLostPeer(Failure failure);

  absl::Status Leave();

  // OK once this node has left or the job is complete; else why the job failed.
  const std::shared_ptr<Completion>& ended() const { return ended_; }
  absl::Status health() const { return ended_->done() ? ended_->status() : absl::OkStatus(); }

 private:
  // Fails when the job does. The scheduler keeps the deadline, and heartbeats watch the scheduler.
  absl::StatusOr<proto::Control> Ask(proto::Control request);

  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override;
  void OnLost(Peer peer, const absl::Status& reason, Instant now) override;
  Instant OnTurn(Instant now) override;

  void Connect();
  void KeepConnecting(Instant now);
  void KeepHeartbeat(Instant now);
  void SendReport(const Failure& failure);
  void End(absl::Status status);
  std::string SchedulerName() const;

  const Config config_;
  const std::shared_ptr<Completion> ended_ = std::make_shared<Completion>();
  std::atomic<std::uint64_t> progress_ = 0;
  std::atomic<bool> reported_ = false;
  Completion joined_;
  proto::Job job_;

  // The thread's own.
  EventLoop loop_;
  Ticker ticker_;
  proto::Control hello_;
  std::optional<Peer> scheduler_;
  bool admitted_ = false;
  Patience connecting_;
  Instant connect_at_;
  std::string connect_error_ = "no answer";
  Instant last_heard_;
  Instant next_heartbeat_;
  std::optional<std::pair<Instant, Failure>> lost_peer_;
  // What to end with if no verdict has come by then.
  std::optional<std::pair<Instant, absl::Status>> own_verdict_;
  bool over_ = false;
  absl::Status outcome_;

  std::thread thread_;
};

// The failure to report when `self` loses its data connection to `peer`.
absl::Status LostConnection(const std::string& self, const std::string& peer,
                            const absl::Status& reason);

}  // namespace kvstore
