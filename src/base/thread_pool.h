#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace kvstore {

// Threads that share out a list of jobs with their caller. They start with the first list that has
// work for them. One thread at a time calls it.
class ThreadPool {
 public:
  // Gets the job's number, and that of its thread, which is 0 for the caller.
  using Work = absl::FunctionRef<void(std::size_t job, int thread)>;

  // With the caller.
  explicit ThreadPool(int threads) : threads_(threads) {}
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Returns when all jobs have ended, and then throws what one of them threw. It never waits for a
  // helper to wake, so it also works in a forked child, which has none.
  void Run(std::size_t jobs, Work work);

 private:
  void StartHelpers();
  void WakeHelpers();
  void Help(const std::stop_token& stop, int thread);
  void TakeJobs(int thread);

  const int threads_;
  const Work* work_ = nullptr;
  std::size_t jobs_ = 0;
  // Taking a job is what lets a helper look at the two above.
  std::atomic<std::int64_t> untaken_ = 0;
  std::atomic<std::uint32_t> unfinished_ = 0;
  std::atomic<std::uint32_t> calls_ = 0;
  std::atomic<bool> threw_ = false;
  std::exception_ptr thrown_;
  pid_t process_of_helpers_ = 0;
  std::unique_ptr<std::vector<std::jthread>> helpers_;
};

}  // namespace kvstore
