#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/completion.h"
#include "compat/ps/links.h"
#include "compat/ps/scheduler_thread.h"
#include "compat/ps/settings.h"
#include "compat/ps/switchboard.h"
#include "node/scheduler_client.h"

namespace kvstore::pslite {

// A process's part in one job, from its first Start to its last Finalize. Each customer that it
// starts is a SchedulerClient. Thread-safe.
//
// A failure comes as the scheduler's verdict. The links stop, then the desks get it, and only then
// does a call return it: so no array is in use once a call has failed.
class Session final : private Links::Owner {
 public:
  // The references outlive this.
  Session(const Settings& settings, Switchboard& switchboard)
      : settings_(settings), switchboard_(switchboard) {}

  const Config& config() const { return config_; }

  // Blocks until every node has joined.
  absl::Status Join(int customer_id);
  // Null until the job has started.
  const Directory* directory() const { return started_.load() ? &*directory_ : nullptr; }

  absl::Status Barrier(int customer_id, int group, const std::string& tag);
  // Returns whether that was this process's end in the job.
  absl::StatusOr<bool> Finalize(int customer_id, bool do_barrier);

  // Blocks while the request's recipient is a window behind. If the job fails, so has each desk by
  // the time that this returns.
  void AwaitRoom(const Packet& request) { links_.windows().AwaitRoom(RouteOf(request)); }
  void Send(const Packet& packet) { links_.Send(packet); }
  void Report(Failure failure) override;

  // OK, unless the job has failed.
  absl::Status health() const { return stopped_.done() ? stopped_.status() : absl::OkStatus(); }
  // The program has been given `status`. One that has not been given the job's failure may be
  // waiting in its own way for a request or a callback that cannot come, so its process is ended.
  void NoteThrown(const absl::Status& status);

 private:
  struct NodeSlot {
    explicit NodeSlot(const Config& config) : scheduler_client(config, ThisMachine()) {}

    SchedulerClient scheduler_client;
    // Under the session's lock.
    bool joined = false;
    bool leaving = false;
    std::map<int, std::uint32_t> epochs;
  };

  absl::StatusOr<std::shared_ptr<NodeSlot>> AddSlot(int customer_id);
  absl::Status AwaitAdmission(NodeSlot& slot);
  void Begin(const SchedulerClient::Admission& admission, std::uint64_t incarnation);
  std::vector<std::shared_ptr<NodeSlot>> JoinedSlots() const;
  absl::Status Shut(const std::vector<std::shared_ptr<NodeSlot>>& slots);
  void Fail(const absl::Status& status);
  absl::Status AwaitFailure();

  Address AddressOf(const Route& route) const;
  void OnPacket(Packet packet, int recipient, Receipt receipt) override;
  bool IsWaiting(const Route& route) const override;
  void OnTick(Instant now, bool has_sent) override;
  void OnStopped(const absl::Status& thrown) override;
  void CheckScheduler(const SchedulerClient& scheduler_client, Instant now);

  const Settings& settings_;
  const Config& config_ = settings_.job;
  Switchboard& switchboard_;
  // The links have stopped, and the desks know it.
  Completion stopped_;

  // These do not change once `started_`.
  std::atomic<bool> started_ = false;
  std::optional<Directory> directory_;
  // By id, for each of this process's nodes but the first.
  std::map<int, int> further_customers_;

  // The links' thread's own.
  std::optional<Instant> scheduler_away_since_;

  mutable std::mutex mutex_;
  std::optional<proto::Node> addresses_;
  absl::Status failure_;
  bool failure_thrown_ = false;
  bool shutting_ = false;

  // In this order, since each one's thread uses those before it.
  std::unique_ptr<SchedulerThread> scheduler_;
  Links links_{config_, *this};
  std::map<int, std::shared_ptr<NodeSlot>> slots_;
};

// For when a wait cannot end in an exception.
[[noreturn]] void EndProcess(const std::string& message);

}  // namespace kvstore::pslite
