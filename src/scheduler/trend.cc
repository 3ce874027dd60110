#include "scheduler/trend.h"

#include <algorithm>

namespace kvstore {
namespace {

// Heartbeats and samples together hide a step for nearly this long.
constexpr double kLongestLagSeconds = 2;
// With fewer stall samples than this, the share that awaited a worker is mostly noise.
constexpr std::uint64_t kFewestLooks = 15;

double SecondsBetween(std::int64_t from_us, std::int64_t to_us) {
  return (static_cast<double>(to_us) - static_cast<double>(from_us)) / 1e6;
}

}  // namespace

void Trend::Add(const proto::NodeStats& stats, Instant now) {
  if (stats.noted_us() == 0) return;
  if (samples_.empty()) stepped_at_ = now;
  if (!samples_.empty() && stats.steps() > samples_.back().steps()) {
    const proto::NodeStats& last = samples_.back();
    stepped_at_ = now;
    if (last.steps() > 0) {
      step_seconds_ = SecondsBetween(last.last_step_us(), stats.last_step_us()) /
                      static_cast<double>(stats.steps() - last.steps());
    }
  }
  samples_.push_back(stats);
  if (samples_.size() > kWindow + 1) samples_.pop_front();
}

std::optional<Trend::Rates> Trend::RatesOver(std::size_t samples) const {
  if (samples_.empty()) return {};
  const proto::NodeStats& last = samples_.back();
  const proto::NodeStats& first =
      samples_[samples_.size() - 1 - std::min(samples, samples_.size() - 1)];
  // A worker at rest notes nothing, and then its statistics only age.
  const auto moment = [](const proto::NodeStats& stats) {
    return SecondsBetween(0, stats.noted_us()) + SecondsBetween(0, stats.age_us());
  };
  const double seconds = moment(last) - moment(first);
  if (seconds <= 0) return {};
  return Rates{static_cast<double>(last.sent_bytes() - first.sent_bytes()) / seconds,
               static_cast<double>(last.received_bytes() - first.received_bytes()) / seconds};
}

std::optional<double> Trend::StepSeconds(Instant now) const {
  if (samples_.empty() || samples_.back().steps() == 0) return std::nullopt;
  const double present = InSeconds(now - stepped_at_);
  return present > step_seconds_.value_or(0) + kLongestLagSeconds ? present : step_seconds_;
}

void Trend::RaiseAwaitedShares(std::vector<double>& shares) const {
  if (samples_.empty()) return;
  const proto::StallSamples& first = samples_.front().stalls();
  const proto::StallSamples& last = samples_.back().stalls();
  const std::uint64_t looks = last.looks() - first.looks();
  if (looks < kFewestLooks) return;
  for (int rank = 0; rank < last.lacked_size() && rank < std::ssize(shares); ++rank) {
    const std::uint64_t before = rank < first.lacked_size() ? first.lacked(rank) : 0;
    shares[rank] = std::max(
        shares[rank], static_cast<double>(last.lacked(rank) - before) / static_cast<double>(looks));
  }
}

std::vector<int> FindOutliers(const std::vector<std::optional<double>>& by_rank,
                              bool (*stands_out)(double value, double median)) {
  std::vector<double> sorted;
  for (const std::optional<double>& value : by_rank) {
    if (value) sorted.push_back(*value);
  }
  if (sorted.size() < 2) return {};
  std::ranges::sort(sorted);
  // For any value above it, the element chosen here is the lower median of the other values.
  const double median = sorted[(sorted.size() - 2) / 2];
  std::vector<int> outliers;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (by_rank[rank] && stands_out(*by_rank[rank], median)) outliers.push_back(rank);
  }
  return outliers;
}

}  // namespace kvstore
