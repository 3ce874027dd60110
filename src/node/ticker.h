#pragma once

#include <optional>

#include "base/time.h"

namespace kvstore {

// Paces a loop's periodic checks, and notices when the loop itself has not been running.
class Ticker {
 public:
  static constexpr Duration kPeriod = std::chrono::milliseconds(100);

  Instant next() const { return next_; }

  // If a tick is due, returns how late it is. A process that was suspended must not count that
  // time against its peers' heartbeats.
  std::optional<Duration> Due(Instant now) {
    if (now < next_) return std::nullopt;
    const Duration late = now - next_;
    next_ = now + kPeriod;
    return late;
  }

 private:
  Instant next_ = Clock::now();
};

}  // namespace kvstore
