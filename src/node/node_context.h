#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "node/scheduler_client.h"
#include "node/timeline.h"

namespace kvstore {

// What the lanes of a server, worker or reader share. Thread-safe.
class NodeContext {
 public:
  // The references outlive this.
  NodeContext(const Config& job_config, Host& machine, SchedulerClient& tie,
              SchedulerClient::Admission admitted);

  // Before any lane is made. A failure has been reported to the scheduler.
  absl::Status OpenTimeline();
  // What holds up one lane tends to hold up all, and one of them is enough to tell.
  void Warn(int lane, const std::string& message);

  const Config& config;
  Host& host;
  SchedulerClient& scheduler_client;
  const SchedulerClient::Admission admission;
  // A reader has rank -1.
  const NodeId self;
  // Null unless one was asked for.
  std::unique_ptr<Timeline> timeline;

 private:
  std::mutex mutex_;
  int last_warner_ = 0;
  Instant quiet_until_;
};

}  // namespace kvstore
