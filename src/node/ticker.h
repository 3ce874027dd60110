#pragma once

#include "base/time.h"

namespace kvstore {

// Paces the periodic checks of an event loop's handler, which calls Due in each OnTurn, on the
// loop's thread. A tick is a turn in which Due returns true.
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
