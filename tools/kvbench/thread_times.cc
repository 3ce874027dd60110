#include "thread_times.h"

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace kvbench {

ThreadTimes::Nanoseconds ThreadTimes::Sample() const {
  // The kernel updates a running thread's total only at a tick, or when its clock is read.
  timespec unused = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &unused);

  Nanoseconds totals;
  const std::string tasks = "/proc/" + std::to_string(process_) + "/task";
  for (const std::filesystem::path& task : std::filesystem::directory_iterator(tasks)) {
    if (std::int64_t total = 0; std::ifstream(task / "schedstat") >> total) {
      totals[std::stoi(task.filename())] = total;
    }
  }
  return totals;
}

void ThreadTimes::Start() { at_start_ = Sample(); }

void ThreadTimes::Stop() {
  for (const auto& [thread, total] : Sample()) spent_[thread] += total - at_start_[thread];
}

double ThreadTimes::Milliseconds() const {
  std::int64_t sum = 0;
  for (const auto& [thread, time] : spent_) sum += time;
  return 1e-6 * static_cast<double>(sum);
}

double ThreadTimes::BusiestShare() const {
  std::int64_t most = 0;
  for (const auto& [thread, time] : spent_) most = std::max(most, time);
  if (most == 0) {
    throw std::runtime_error(
        "no thread's CPU time could be read. Use a kernel that has /proc/PID/schedstat.");
  }
  return 1e-6 * static_cast<double>(most) / Milliseconds();
}

}  // namespace kvbench
