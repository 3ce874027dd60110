#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "node/scheduler_client.h"
#include "node/timeline.h"

namespace kvstore {

// What the lanes of a server, worker or reader share. Server or Client makes it once the scheduler
// has admitted the node, and every lane's thread then uses it. Thread-safe.
class NodeContext {
 public:
  // The references outlive this.
  NodeContext(const Config& job_config, Host& machine, SchedulerClient& client,
              SchedulerClient::Admission admitted);

  // Call this before any lane is made. It reports a failure, and waits for the job's outcome.
  absl::Status OpenTimeline();
  // Logs `message`, unless another lane has just warned: what holds up one tends to hold up all.
  void Warn(int lane, const std::string& message);

  const Config& config;
  Host& host;
  SchedulerClient& scheduler_client;
  const SchedulerClient::Admission admission;
  // A reader has rank -1.
  const NodeId self;
  // Null unless KVSTORE_TIMELINE_DIR is set.
  std::unique_ptr<Timeline> timeline;

 private:
  std::mutex mutex_;
  int last_warner_ = 0;
  Instant quiet_until_;
};

}  // namespace kvstore
