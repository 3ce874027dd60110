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
#include "compat/ps/customer_router.h"
#include "compat/ps/links.h"
#include "compat/ps/scheduler_thread.h"
#include "compat/ps/settings.h"
#include "node/scheduler_client.h"

namespace kvstore::pslite {

// A process's part in one job, from its first Start to its last Finalize. postoffice.cc calls it
// from any of the program's threads, and Links from its own. Each customer that is started joins as
// a node, with a SchedulerClient. When the job fails, the links stop, then the customers get the
// failure, and only then does a call return it: so no array is in use once a call has failed.
class Session final : private Links::Owner {
 public:
  // The references outlive this.
  Session(const Settings& settings, CustomerRouter& router)
      : settings_(settings), router_(router) {}

  const Config& config() const { return config_; }

  // Blocks until every node has joined.
  absl::Status Join(int customer_id);
  // Null until the job has started.
  const Directory* directory() const { return started_.load() ? &*directory_ : nullptr; }

  absl::Status Barrier(int customer_id, int group, const std::string& tag);
  // Returns whether the whole process has left the job, and not only this customer.
  absl::StatusOr<bool> Finalize(int customer_id, bool do_barrier);

  // Blocks while the request's recipient is a window behind. If the job fails, so has each customer
  // by the time that this returns.
  void AwaitRoom(const Packet& request) { links_.windows().AwaitRoom(RouteOf(request)); }
  void Send(const Packet& packet) { links_.Send(packet); }
  void Report(Failure failure) override;

  // OK, unless the job has failed.
  absl::Status health() const { return stopped_.done() ? stopped_.status() : absl::OkStatus(); }
  // Records that `status` was thrown to the program. A program that is not thrown the job's failure
  // may be waiting for a request or a callback that cannot come, so its process is ended.
  void NoteThrown(const absl::Status& status);

 private:
  struct BarrierCount {
    // Held during a barrier, since the scheduler takes a node's calls for one group one at a time.
    std::mutex mutex;
    std::uint32_t epoch = 0;
  };
  struct LocalNode {
    explicit LocalNode(const Config& config) : scheduler_client(config, ThisMachine()) {}

    SchedulerClient scheduler_client;
    // The rest is guarded by the session's lock.
    bool joined = false;
    bool leaving = false;
    // By group.
    std::map<int, BarrierCount> barriers;
  };

  absl::StatusOr<std::shared_ptr<LocalNode>> AddNode(int customer_id);
  absl::Status AwaitAdmission(LocalNode& node);
  void Begin(const SchedulerClient::Admission& admission, std::uint64_t incarnation);
  std::vector<std::shared_ptr<LocalNode>> JoinedNodes() const;
  absl::Status LeaveJob(const std::vector<std::shared_ptr<LocalNode>>& nodes);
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
  CustomerRouter& router_;
  // Finished once the links have stopped, and the customers know it.
  Completion stopped_;

  // These do not change once `started_`.
  std::atomic<bool> started_ = false;
  std::optional<Directory> directory_;
  // The customer id of each of this process's nodes but the first, by node id.
  std::map<int, int> further_customers_;

  // Only the links' thread uses this.
  std::optional<Instant> scheduler_away_since_;

  mutable std::mutex mutex_;
  std::optional<proto::Node> addresses_;
  absl::Status failure_;
  bool failure_thrown_ = false;
  bool leaving_job_ = false;

  // These are declared in this order because each one's thread uses the members before it.
  std::unique_ptr<SchedulerThread> scheduler_;
  EventLoop loop_{ThisMachine().clock(), EventLoop::kDataPathSpin};
  Links links_{config_, loop_, *this};
  std::map<int, std::shared_ptr<LocalNode>> nodes_;
};

// Logs the message and exits with status 1, for a wait that cannot end in an exception.
[[noreturn]] void EndProcess(const std::string& message);

}  // namespace kvstore::pslite
