#pragma once

#include "absl/status/status.h"
#include "base/progress_timer.h"
#include "base/time.h"
#include "kvstore/device.h"

namespace kvstore {

// Paces a wait for a GPU, and gives it a deadline. CUDA's own waits have none, and its callbacks
// hold up their stream, so events are polled. Event::Wait, Copier and Watcher each keep their own,
// on the thread that waits.
class Polling {
 public:
  Polling(Duration timeout, Instant now) : timeout_(timeout), timer_(now) {}

  void NoteProgress(Instant now) { timer_.NoteProgress(now); }
  // How long to sleep before the next poll: not at all at first, and then a fraction of the wait.
  Duration Pause(Instant now) const;
  // Logs a long wait, and fails one that has reached the timeout.
  absl::Status Check(Device device, Instant now);
  // Calls Check, and then sleeps for Pause. Throws Error.
  void CheckAndPause(Device device);

 private:
  Duration timeout_;
  ProgressTimer timer_;
};

// Returns KVSTORE_TIMEOUT, for the waits that belong to no store. Throws Error.
Duration ProcessTimeout();

}  // namespace kvstore
