#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "base/unique_fd.h"

namespace kvstore {

// How other threads reach an event loop: they post tasks, which the loop's thread runs at the start
// of its next turn. Posting makes a system call only when the loop sleeps.
class Mailbox {
 public:
  using Task = std::function<void()>;

  // Throws Error if the process is out of file descriptors.
  Mailbox();

  // These two are for any thread. Once the loop has ended, tasks are dropped.
  void Post(Task task);
  // Makes the loop take another turn.
  void Wake();

  // The rest is for the loop.
  bool woken() const { return woken_.load(); }
  // Returns whether the loop had been woken.
  bool RunTasks();
  // Like Van::PrepareToSleep. EndSleep follows in either case.
  int PrepareToSleep();
  void EndSleep();
  void Close();

 private:
  UniqueFd event_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;
  std::mutex mutex_;
  std::vector<Task> tasks_;
  bool closed_ = false;
};

}  // namespace kvstore
