#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "scheduler/failure_detector.h"
#include "scheduler/map_publisher.h"

namespace kvstore {

// The life cycle that a store's scheduler and a ps-lite job's share: hellos, heartbeats, the wait
// for the start, and the end. It is a state machine with no I/O and no clock: events and the time
// go in, and effects come out. SchedulerLoop drives it on the scheduler's loop thread.
class CoordinatorBase {
 public:
  virtual ~CoordinatorBase() = default;

  // A status that is not OK says why the message was dropped.
  absl::Status OnMessage(Peer from, const proto::Control& message, Instant now);
  void OnLost(Peer peer, const std::string& reason, Instant now);
  // To be called periodically, and at next_deadline().
  void OnTick(Instant now);
  Instant next_deadline() const { return job_.next_deadline; }
  SchedulerEffects TakeEffects() { return std::exchange(job_.effects, {}); }

  const NodeTable& nodes() const { return job_.nodes; }
  const proto::JobMap& map() const { return job_.map; }
  bool running() const { return job_.running(); }
  // Set once the job has ended. Its status is OK if the job succeeded.
  const std::optional<Failure>& outcome() const { return end_.outcome(); }
  // Whether the job has ended, and every node has disconnected or has had its time to.
  bool MayExit(Instant now) const { return end_.MayExit(now); }

 protected:
  using Entry = NodeTable::Entry;

  // `config` outlives this.
  CoordinatorBase(const Config& config, std::uint64_t term, proto::Pass pass, Instant now)
      : job_{config}, maps_(job_, term, std::move(pass)), detector_(job_, end_, now), start_(now) {}

  // Refuses a node that CheckHello rejects. Otherwise adds it to the table, and calls OnConnected.
  virtual void OnHello(Peer from, const proto::Control& request, Instant now);
  virtual absl::Status CheckHello(const proto::Hello& hello, Instant now) = 0;
  virtual void OnConnected(Instant now) = 0;
  // These two are not called once the job has ended.
  virtual absl::Status OnNodeMessage(Entry& node, Peer from, const proto::Control& message,
                                     Instant now) = 0;
  virtual void RunChecks(Instant now) = 0;

  // Records and answers a heartbeat. Returns whether the node has got work done since its last.
  bool AnswerHeartbeat(Entry& node, Peer from, const proto::Heartbeat& heartbeat,
                       BarrierTable& barriers, Instant now);
  // Keeps the deadline of the start. `remedy` is followed by "with the same DMLC_* variables".
  void CheckStartUp(const char* remedy, Instant now);
  static absl::Status NotExpectedFrom(const Entry& node);

  JobState job_;
  JobEnd end_{job_};
  MapPublisher maps_;
  FailureDetector detector_;

 private:
  ProgressTimer start_;
};

}  // namespace kvstore
