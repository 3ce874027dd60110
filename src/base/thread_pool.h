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

// Runs a list of jobs on the calling thread and some helper threads, which start on first use. The
// local store's CpuRunner uses it to update blocks in parallel. One thread at a time may call it.
class ThreadPool {
 public:
  // Receives the job's index and the thread's index, which is 0 for the caller.
  using Work = absl::FunctionRef<void(std::size_t job, int thread)>;

  // `threads` includes the calling thread.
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
  // A helper may read `work_` and `jobs_` only after it has claimed a job from this counter.
  std::atomic<std::int64_t> untaken_ = 0;
  std::atomic<std::uint32_t> unfinished_ = 0;
  std::atomic<std::uint32_t> calls_ = 0;
  std::atomic<bool> threw_ = false;
  std::exception_ptr thrown_;
  pid_t process_of_helpers_ = 0;
  std::unique_ptr<std::vector<std::jthread>> helpers_;
};

}  // namespace kvstore
