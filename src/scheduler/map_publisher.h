#pragma once

#include <cstdint>
#include <utility>

#include "scheduler/barrier_table.h"
#include "scheduler/job_state.h"

namespace kvstore {

// Numbers the job's maps and sends them out: as a broadcast to the nodes in the job, and as the
// welcome that answers a hello. Coordinators and Rebalancer call it on the scheduler's loop thread.
class MapPublisher {
 public:
  MapPublisher(JobState& job, std::uint64_t term, proto::Pass pass)
      : job_(job), term_(term), pass_(std::move(pass)) {}

  // Takes over an earlier scheduler's job. Later maps have a higher term than `map`.
  void Resume(const proto::JobMap& map, const proto::Pass& pass);
  void Publish(Instant now);
  // For a change that can wait until the next tick, which calls PublishIfStale.
  void MarkStale() { stale_ = true; }
  void PublishIfStale(Instant now) {
    if (stale_) Publish(now);
  }
  // Whether deaths and newcomers must wait because a map has just gone out. If so, a tick follows.
  bool IsBatching(Instant now);
  // Answers each hello that can be answered, with the published map and the last barriers.
  void WelcomeAll(const BarrierTable& barriers);

 private:
  JobState& job_;
  std::uint64_t term_;
  proto::Pass pass_;
  bool stale_ = false;
  Envelope::Shared welcome_;
  Instant batch_until_;
};

}  // namespace kvstore
