#include "scheduler/monitor.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "node/ticker.h"

namespace kvstore {
namespace {

constexpr Duration kSamplePeriod = std::chrono::seconds(1);
constexpr std::size_t kSamplesKept = 300;
constexpr std::size_t kEventsKept = 100;
// Peers supply parts of an event's text, so it is cut here. Any of our own messages fits.
constexpr std::size_t kLongestEvent = 8192;

}  // namespace

void Monitor::OnTick(Instant now) {
  if (job_.running()) {
    job_.barriers().Survey(stall_sampler_, now);
    stall_sampler_.Conclude(job_.map().workers_size());
  }
  if (now < next_sample_) return;
  // Ticks come a little late, so the nearest is the one just before the period ends.
  next_sample_ = now + kSamplePeriod - Ticker::kPeriod / 2;
  TakeSample(now);
}

void Monitor::TakeSample(Instant now) {
  proto::NodeStats own;
  own.set_noted_us(1);
  *own.mutable_stalls() = stall_sampler_.seen();
  own_trend_.Add(own, now);

  std::map<std::uint64_t, Trend> earlier = std::exchange(trends_, {});
  Sample sample{.at = now};
  std::vector<double> steps;
  for (const NodeTable::Entry& node : job_.nodes().entries()) {
    Trend& trend = trends_[node.incarnation()] = std::move(earlier[node.incarnation()]);
    trend.Add(node.heartbeat.stats(), now);
    if (node.role() != Role::kWorker || !node.slot || !IsLive(job_.map().workers(*node.slot)))
      continue;
    const Trend::Rates rates = trend.RatesOver(1).value_or(Trend::Rates{});
    sample.rates.sent += rates.sent;
    sample.rates.received += rates.received;
    if (const std::optional<double> seconds = trend.StepSeconds(now)) steps.push_back(*seconds);
  }
  if (!steps.empty()) {
    std::ranges::sort(steps);
    sample.median_step_seconds = steps[(steps.size() - 1) / 2];
    sample.slowest_step_seconds = steps.back();
  }
  history_.push_back(sample);
  if (history_.size() > kSamplesKept) history_.pop_front();
}

void Monitor::NoteEvent(Event event) {
  event.text.resize(std::min(event.text.size(), kLongestEvent));
  events_.push_back(std::move(event));
  if (events_.size() > kEventsKept) events_.pop_front();
}

const Trend& Monitor::TrendOf(std::uint64_t incarnation) const {
  static const Trend& unknown = *new Trend;
  const auto found = trends_.find(incarnation);
  return found == trends_.end() ? unknown : found->second;
}

}  // namespace kvstore
