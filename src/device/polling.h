#pragma once

#include "absl/status/status.h"
#include "base/progress_timer.h"
#include "base/time.h"
#include "kvstore/device.h"

namespace kvstore {

// Paces and bounds a wait for a GPU. CUDA's own waits have no deadline, and its callbacks hold up
// their stream, so events are polled. Reads no clock.
class Polling {
 public:
  Polling(Duration timeout, Instant now) : timeout_(timeout), timer_(now) {}

  void NoteProgress(Instant now) { timer_.NoteProgress(now); }
  // How long to sleep before the next look: not at all at first, and then a fraction of the wait.
  Duration Pause(Instant now) const;
  // Logs a long wait, and fails one that has reached the timeout.
  absl::Status Check(Device device, Instant now);
  // Both, on this thread. Throws Error.
  void CheckAndPause(Device device);

 private:
  Duration timeout_;
  ProgressTimer timer_;
};

// KVSTORE_TIMEOUT, for the waits that belong to no store. Throws Error.
Duration ProcessTimeout();

}  // namespace kvstore
