#pragma once

#include <optional>

#include "scheduler/job_state.h"
#include "scheduler/slot_scanner.h"

namespace kvstore {

// Holds the job's outcome, sends it to every node, and says when the scheduler may exit. Any part
// of a coordinator may end the job, on the scheduler's loop thread. The first outcome stands.
class JobEnd {
 public:
  explicit JobEnd(JobState& job) : job_(job) {}

  // A status of OK means success.
  void End(Failure outcome, Instant now);
  // Counts dead workers whose replacements the job waits for.
  bool HasWorkers();
  // The job succeeds if some worker closed its store, and fails if they all died.
  void EndIfNoWorkerRemains(Instant now);

  const std::optional<Failure>& outcome() const { return outcome_; }
  static proto::Control MessageOf(const Failure& outcome);
  // Keeps the scheduler from exiting early, for a node that may still dial to hear the outcome.
  void ExpectLateCaller() { expects_late_caller_ = true; }
  bool MayExit(Instant now) const;

 private:
  JobState& job_;
  SlotScanner workers_;
  std::optional<Failure> outcome_;
  Instant exit_by_;
  bool expects_late_caller_ = false;
};

}  // namespace kvstore
