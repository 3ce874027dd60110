#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "node/stall_sampler.h"
#include "scheduler/coordinator.h"
#include "scheduler/trend.h"

namespace kvstore {

// Keeps a job's recent events and rates for the status report, from what its Coordinator hears
// anyway. It has no I/O and no clock, and changes nothing in the job. The scheduler ticks it, and
// WriteReport reads it, on the scheduler's loop thread.
class Monitor {
 public:
  struct Event {
    Instant at;
    bool warns;
    std::string text;
  };
  // One second of the job, over all workers.
  struct Sample {
    Instant at;
    Trend::Rates rates;
    std::optional<double> median_step_seconds;
    std::optional<double> slowest_step_seconds;
  };

  // `job` outlives this.
  explicit Monitor(const Coordinator& job) : job_(job) {}

  void OnTick(Instant now);
  void NoteEvent(Event event);

  // Returns an empty trend for an unknown process.
  const Trend& TrendOf(std::uint64_t incarnation) const;
  // These two have the scheduler's own samples of which workers the barriers wait for.
  const StallSampler& stalls() const { return stall_sampler_; }
  const Trend& own_trend() const { return own_trend_; }
  const std::deque<Event>& events() const { return events_; }
  const std::deque<Sample>& history() const { return history_; }

 private:
  void TakeSample(Instant now);

  const Coordinator& job_;
  Instant next_sample_;
  StallSampler stall_sampler_;
  Trend own_trend_;
  std::map<std::uint64_t, Trend> trends_;
  std::deque<Event> events_;
  std::deque<Sample> history_;
};

}  // namespace kvstore
