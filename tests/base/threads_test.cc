#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/completion.h"
#include "base/thread_pool.h"
#include "gmock/gmock.h"

namespace kvstore {
namespace {

TEST(ThreadPool, RunsEachJobOnceBeforeItReturns) {
  ThreadPool pool(4);
  for (std::size_t call = 0; call < 2000; ++call) {
    std::vector<int> runs(call % 9);
    pool.Run(runs.size(), [&](std::size_t job, int /*thread*/) {
      std::this_thread::yield();
      ++runs[job];
    });
    ASSERT_THAT(runs, testing::Each(1));
    // Long enough for the helpers to fall asleep.
    if (call % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

TEST(ThreadPool, ThrowsWhatAJobThrewOnceAllHaveEnded) {
  ThreadPool pool(3);
  std::atomic<int> ended = 0;
  const auto fail_one = [&](std::size_t job, int /*thread*/) {
    ++ended;
    if (job == 5) throw std::out_of_range("five");
  };
  EXPECT_THROW(pool.Run(40, fail_one), std::out_of_range);
  EXPECT_EQ(ended, 40);
  EXPECT_NO_THROW(pool.Run(5, fail_one));
}

TEST(ThreadPool, WorksAndEndsInAForkedChild) {
  auto pool = std::make_unique<ThreadPool>(3);
  std::atomic<int> runs = 0;
  const auto count = [&](std::size_t /*job*/, int /*thread*/) { ++runs; };
  pool->Run(8, count);
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    pool->Run(8, count);
    pool.reset();
    _exit(runs);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 16) << status;
}

TEST(Completion, CallbacksRunOnceAndInOrderWheneverTheyAreAdded) {
  for (int trial = 0; trial < 500; ++trial) {
    Completion completion;
    std::vector<int> early;
    std::atomic<int> racing = 0;
    for (int i = 0; i < 3; ++i) completion.OnDone([&, i](const auto&) { early.push_back(i); });
    const std::jthread finisher([&] { completion.Finish(absl::AbortedError("")); });
    for (int i = 0; i < 200; ++i) {
      completion.OnDone([&](const absl::Status& status) { racing += status.ok() ? 0 : 1; });
    }
    ASSERT_TRUE(absl::IsAborted(completion.Wait(Completion::Stage::kSettled)));
    ASSERT_THAT(early, testing::ElementsAre(0, 1, 2));
    ASSERT_EQ(racing, 200);
  }
}

}  // namespace
}  // namespace kvstore
