#pragma once

#include <algorithm>

#include "base/time.h"

namespace kvstore {

// The policy of every long wait: warn now and then, and give up after a timeout without progress.
// Each role's state machine and the GPU waits own one for each wait, and call it on their own
// thread. It reads no clock, so the simulator can drive it.
class ProgressTimer {
 public:
  enum class Action { kKeepWaiting, kWarn, kGiveUp };

  // A step may rightly take long, whereas someone who has just started a job is watching it.
  static constexpr Duration kQuietInTraining = std::chrono::seconds(30);
  static constexpr Duration kQuietAtStartUp = std::chrono::seconds(2);
  // A healthy worker can spend many seconds importing PyTorch before it dials the scheduler.
  static constexpr Duration kQuietWhileNodesLoad = std::chrono::seconds(15);

  ProgressTimer() = default;
  explicit ProgressTimer(Instant now) : since_(now) {}

  void NoteProgress(Instant now) { *this = ProgressTimer(now); }
  Duration waited(Instant now) const { return now - since_; }

  // Warns after `quiet`, and then whenever the wait has doubled or grown by a minute.
  Action Check(Instant now, Duration timeout, Duration quiet) {
    const Duration so_far = waited(now);
    if (so_far >= timeout) return Action::kGiveUp;
    if (so_far < std::max(next_warning_, std::min(quiet, timeout / 2))) return Action::kKeepWaiting;
    next_warning_ = so_far + std::min<Duration>(so_far, std::chrono::minutes(1));
    return Action::kWarn;
  }

 private:
  Instant since_;
  Duration next_warning_{};
};

}  // namespace kvstore
