#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/time.h"
#include "protocol/control.pb.h"

namespace kvstore {

// Something that cannot go on without certain workers.
struct Stall {
  // Such as "key 'w', round 7".
  std::string what;
  // The ranks of those workers, in ascending order.
  std::vector<int> missing;
  // For the log, with the remedy.
  std::string message;
};

// Finds out which workers a node waits for, for the status page. It samples, which costs the data
// path nothing: at each tick, a server's lane or the scheduler's Monitor calls Offer for each of
// its waits and then Conclude, on its own thread.
class StallSampler {
 public:
  // Workers that keep step with each other are this far apart all the time.
  static constexpr Duration kShortestWait = std::chrono::milliseconds(2);

  // `describe` returns a Stall. Many waits begin together, and any of them will do, so it is called
  // only for a wait that is clearly the longest so far.
  template <typename Describer>
  void Offer(Duration waited, const Describer& describe) {
    if (waited < (longest_ ? waited_ + waited_ / 8 : kShortestWait)) return;
    longest_ = describe();
    waited_ = waited;
  }

  void Conclude(int num_workers) {
    seen_.set_looks(seen_.looks() + 1);
    seen_.mutable_lacked()->Resize(num_workers, 0);
    seen_.clear_wait();
    const std::optional<Stall> stall = std::exchange(longest_, std::nullopt);
    if (!stall || stall->missing.empty()) return;
    proto::StallSamples::Wait& wait = *seen_.mutable_wait();
    wait.set_what(stall->what);
    wait.set_waited_us(Microseconds(waited_));
    wait.mutable_missing_workers()->Add(stall->missing.begin(), stall->missing.end());
    for (const int rank : stall->missing) seen_.set_lacked(rank, seen_.lacked(rank) + 1);
  }

  const proto::StallSamples& seen() const { return seen_; }

 private:
  std::optional<Stall> longest_;
  Duration waited_{};
  proto::StallSamples seen_;
};

}  // namespace kvstore
