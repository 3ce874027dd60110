#include "base/thread_pool.h"

#include <unistd.h>

#include <tuple>
#include <utility>

#include "base/address_space.h"
#include "base/resources.h"
#include "base/status.h"
#include "base/time.h"

namespace kvstore {
namespace {

// Longer than the pause between two calls of a training step.
constexpr Duration kSpinBetweenTasks = std::chrono::microseconds(200);

void AwaitChange(const std::atomic<std::uint32_t>& word, std::uint32_t old) {
  const Instant sleep_at = Clock::now() + kSpinBetweenTasks;
  while (word.load() == old && Clock::now() < sleep_at) std::this_thread::yield();
  word.wait(old);
}

}  // namespace

ThreadPool::~ThreadPool() {
  // In a forked child the helpers do not exist, and joining them would wait for ever.
  if (helpers_ && getpid() != process_of_helpers_) std::ignore = helpers_.release();
}

void ThreadPool::StartHelpers() {
  process_of_helpers_ = getpid();
  helpers_ = std::make_unique<std::vector<std::jthread>>();
  ConserveAddressSpace();
  // If some helpers fail to start, the others do their share. Under `ulimit -v`, the stacks must
  // leave half of the limit to the data.
  Catching([&] {
    for (int thread = 1; thread < threads_ && HasAddressSpaceFor(AddressSpaceLimit() / 2); ++thread)
      helpers_->emplace_back([this, thread](const std::stop_token& stop) { Help(stop, thread); });
  }).IgnoreError();
}

void ThreadPool::Run(std::size_t jobs, Work work) {
  if (jobs == 1 || threads_ == 1) {
    for (std::size_t job = 0; job < jobs; ++job) work(job, 0);
    return;
  }
  if (!helpers_) StartHelpers();
  work_ = &work;
  jobs_ = jobs;
  unfinished_ = static_cast<std::uint32_t>(jobs);
  untaken_ = static_cast<std::int64_t>(jobs);
  WakeHelpers();
  TakeJobs(0);
  for (std::uint32_t left = unfinished_; left > 0; left = unfinished_)
    AwaitChange(unfinished_, left);
  if (threw_.exchange(false)) std::rethrow_exception(std::exchange(thrown_, nullptr));
}

void ThreadPool::WakeHelpers() {
  ++calls_;
  calls_.notify_all();
}

void ThreadPool::Help(const std::stop_token& stop, int thread) {
  const std::stop_callback wake(stop, [this] { WakeHelpers(); });
  for (std::uint32_t seen = calls_; !stop.stop_requested(); seen = calls_) {
    TakeJobs(thread);
    AwaitChange(calls_, seen);
  }
}

void ThreadPool::TakeJobs(int thread) {
  for (std::int64_t left = untaken_--; left > 0; left = untaken_--) {
    try {
      (*work_)(jobs_ - left, thread);
    } catch (...) {
      if (!threw_.exchange(true)) thrown_ = std::current_exception();
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace kvstore
