#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

namespace kvbench {

// Sums the CPU time of each thread of one process, over the spans from Start to Stop.
class ThreadTimes {
 public:
  explicit ThreadTimes(pid_t process) : process_(process) {}

  // Both throw if the process is gone. A thread that ends between them is not counted.
  void Start();
  void Stop();

  double Milliseconds() const;
  // From 0 to 1. Throws if no thread has run.
  double BusiestShare() const;

 private:
  // By thread id.
  using Nanoseconds = std::map<pid_t, std::int64_t>;

  Nanoseconds Sample() const;

  pid_t process_;
  Nanoseconds at_start_;
  Nanoseconds spent_;
};

}  // namespace kvbench
