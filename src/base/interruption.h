#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "absl/status/status.h"
#include "base/time.h"

namespace kvstore {

// Lets a thread's InterruptScope end that thread's waits. Completion::Wait, the worker's blocking
// calls and the scheduler's and server's main functions use it. All of its state is per thread.
class Interruption {
 public:
  // Protects waits that must not return early. If the thread is interrupted, such a wait calls
  // `give_up` once, which should make it end soon, and keeps waiting.
  class Guard {
   public:
    explicit Guard(std::function<void()> give_up = [] {});
    ~Guard();
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

   private:
    friend class Interruption;
    std::function<void()> give_up_;
    Guard* outer_;
  };

  static absl::Status Status();

  // A wait calls this before it sleeps. Returns true if the wait must end with Status().
  static bool Check(bool after_signal = false);
  // How long a wait may sleep before it calls Check again, if there is a limit.
  static std::optional<Duration> LongestSleep();

  // Locks a mutex that another thread may hold for a long wait. Throws Error if interrupted.
  static std::unique_lock<std::mutex> Lock(std::mutex& mutex);
};

}  // namespace kvstore
