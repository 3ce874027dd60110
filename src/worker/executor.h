#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace kvstore {

// Runs tasks in order, on a thread that starts with the first task. The local store posts to it the
// calls that do not run on the user's thread. Thread-safe.
class Executor {
 public:
  Executor() = default;
  // Waits until every posted task has run.
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // `task` must not throw.
  void Post(std::function<void()> task);

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace kvstore
