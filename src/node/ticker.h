#pragma once

#include "base/time.h"

namespace kvstore {

// Paces a loop's periodic checks.
class Ticker {
 public:
  static constexpr Duration kPeriod = std::chrono::milliseconds(100);

  Instant next() const { return next_; }

  bool Due(Instant now) {
    if (now < next_) return false;
    next_ = now + kPeriod;
    return true;
  }

 private:
  Instant next_;
};

}  // namespace kvstore
