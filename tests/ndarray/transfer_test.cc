#include <algorithm>
#include <functional>
#include <random>
#include <thread>

#include "base/completion.h"
#include "gtest/gtest.h"
#include "kvstore/ops.h"
#include "ndarray/access.h"
#include "ndarray/helpers.h"

namespace kvstore {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;
using testing::UnorderedElementsAreArray;

// Their addresses serve as queues.
constexpr char kQueue = 0;
constexpr char kOtherQueue = 1;

struct Transfer {
  std::shared_ptr<Completion> done = std::make_shared<Completion>();
  std::vector<std::shared_ptr<Completion>> after;

  void Succeed() const { done->Finish(absl::OkStatus()); }
  void Fail() const { done->Finish(absl::UnavailableError("server 1 died")); }
};

Transfer Begin(const NDArray& array, Access access, const void* queue = &kQueue) {
  Transfer transfer;
  ArrayAccess::BeginTransfer(array, access, queue, transfer.done, transfer.after);
  return transfer;
}

// On a thread that may not block, a wait shows as an error.
bool WouldWait(const std::function<void()>& use) {
  std::string error;
  std::jthread([&] {
    ForbidBlockingOnThisThread();
    error = ErrorOf(use, ErrorCode::kFailedPrecondition);
  }).join();
  return error.find("cannot wait") != std::string::npos;
}

bool WouldWait(const NDArray& array, Access access) {
  return WouldWait([&] { ArrayAccess::Acquire(array, access); });
}

TEST(Transfers, ReadingSeesWhatAPullWrote) {
  const NDArray array = NDArray::Zeros({1});
  const Transfer pull = Begin(array, Access::kWrite);
  const std::jthread network([&] {
    *reinterpret_cast<float*>(ArrayAccess::Bytes(array).data) = 7;
    pull.Succeed();
  });
  EXPECT_EQ(array.Item(), 7);
}

TEST(Transfers, APushHoldsUpWritesOnly) {
  const NDArray array = NDArray::Zeros({4});
  const Transfer push = Begin(array, Access::kRead);
  EXPECT_FALSE(WouldWait(array, Access::kRead));
  EXPECT_TRUE(WouldWait(array, Access::kWrite));
  // The refused wait has not made the array forget the push.
  EXPECT_TRUE(WouldWait([&] { array.Wait(); }));
  push.Succeed();
  EXPECT_FALSE(WouldWait(array, Access::kWrite));
}

TEST(Transfers, EveryOperationWaits) {
  NDArray pulled = NDArray::Zeros({2, 2});
  NDArray pushed = NDArray::Zeros({2, 2});
  NDArray idle = NDArray::Zeros({2, 2});
  Begin(pulled, Access::kWrite);
  Begin(pushed, Access::kRead);
  const std::vector<std::function<void()>> uses = {
      [&] { pulled.Copy(); },
      [&] { idle.CopyFrom(pulled); },
      [&] { idle + pulled; },
      [&] { pulled * 2; },
      [&] { Sqrt(pulled); },
      [&] { Norm(pulled); },
      [&] { Sum(pulled, 0); },
      [&] { ArgMax(pulled); },
      [&] { Softmax(pulled); },
      [&] { Take(pulled, NDArray::Zeros({1}, DType::kInt32)); },
      [&] { MatMul(idle, pulled); },
      [&] { pushed.Fill(1); },
      [&] { pushed.CopyFrom(idle); },
      [&] { pushed += 1; },
      [&] { MatMulInto(pushed, idle, idle); },
  };
  for (std::size_t i = 0; i < uses.size(); ++i) EXPECT_TRUE(WouldWait(uses[i])) << i;
  EXPECT_FALSE(WouldWait([&] { idle += MatMul(pushed, pushed); }));
}

TEST(Transfers, OnlyOverlappingViewsWait) {
  const NDArray flat = NDArray::Zeros({10});
  Begin(flat.Slice(3, 6), Access::kWrite);
  EXPECT_FALSE(WouldWait(flat.Slice(0, 3), Access::kWrite));
  EXPECT_FALSE(WouldWait(flat.Slice(6, 10), Access::kWrite));
  EXPECT_FALSE(WouldWait(flat.Slice(4, 4), Access::kWrite));
  EXPECT_TRUE(WouldWait(flat.Slice(5, 7), Access::kRead));
  EXPECT_TRUE(WouldWait(flat.Reshape({2, 5}), Access::kRead));
}

TEST(Transfers, AQueueOrdersOnlyTransfersOfTheSameBytes) {
  const NDArray array = NDArray::Zeros({4});
  Begin(array, Access::kWrite);
  const Transfer push = Begin(array, Access::kRead);
  const Transfer pull = Begin(array, Access::kWrite);
  EXPECT_THAT(push.after, IsEmpty());
  EXPECT_THAT(pull.after, IsEmpty());
  EXPECT_THAT(Begin(array.Slice(0, 2), Access::kWrite).after,
              UnorderedElementsAre(push.done, pull.done));
}

TEST(Transfers, ATransferFollowsItselfOnlyAcrossQueues) {
  const NDArray array = NDArray::Zeros({4});
  Transfer both = Begin(array, Access::kRead, &kOtherQueue);
  ArrayAccess::BeginTransfer(array, Access::kWrite, &kOtherQueue, both.done, both.after);
  EXPECT_THAT(both.after, IsEmpty());
  // This is how a list finds that two of its keys share an array.
  ArrayAccess::BeginTransfer(array, Access::kWrite, nullptr, both.done, both.after);
  EXPECT_THAT(both.after, testing::ElementsAre(both.done));
}

TEST(Transfers, FollowsExactlyTheConflictingOnes) {
  struct Started {
    std::int64_t begin, end;
    Access access;
    Transfer transfer;
  };
  const NDArray flat = NDArray::Empty({4096});
  const std::vector<char> queues(1000);
  std::vector<Started> pending;
  std::mt19937 random(1);
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random() % limit);
  };
  for (const char& queue : queues) {
    const std::int64_t begin = below(4096);
    const std::int64_t end = std::min<std::int64_t>(begin + 1 + below(1 << below(13)), 4096);
    const Access access = below(2) == 0 ? Access::kRead : Access::kWrite;
    std::vector<std::shared_ptr<Completion>> expected;
    for (const Started& other : pending) {
      const bool writes = access == Access::kWrite || other.access == Access::kWrite;
      if (writes && begin < other.end && other.begin < end) expected.push_back(other.transfer.done);
    }
    pending.push_back({begin, end, access, Begin(flat.Slice(begin, end), access, &queue)});
    ASSERT_THAT(pending.back().transfer.after, UnorderedElementsAreArray(expected));
    if (pending.size() > 100) {
      const auto finishing = pending.begin() + below(100);
      finishing->transfer.Succeed();
      pending.erase(finishing);
    }
  }
}

TEST(Transfers, AFailureIsThrownOnceAndOnlyOnItsElements) {
  const NDArray flat = NDArray::Zeros({4});
  Transfer both = Begin(flat.Slice(0, 2), Access::kRead);
  ArrayAccess::BeginTransfer(flat.Slice(0, 2), Access::kWrite, &kQueue, both.done, both.after);
  both.Fail();
  EXPECT_NO_THROW(flat.Slice(2, 4).Wait());
  EXPECT_ERROR(flat.Read<float>(), kUnavailable, "server 1 died");
  EXPECT_NO_THROW(flat.Wait());
}

TEST(Transfers, AFailureOutlastsLaterTransfers) {
  const NDArray flat = NDArray::Zeros({100});
  Begin(flat, Access::kWrite).Fail();
  Begin(flat, Access::kWrite).Succeed();
  for (int i = 0; i < 100; ++i) {
    const Transfer later = Begin(flat.Slice(i, i + 1), Access::kWrite, &kOtherQueue);
    ASSERT_THAT(later.after, IsEmpty());
    later.Succeed();
  }
  EXPECT_ERROR(flat.Wait(), kUnavailable, "server 1 died");
}

TEST(Transfers, ARefusedWaitKeepsAFailure) {
  const NDArray flat = NDArray::Zeros({2});
  Begin(flat.Slice(0, 1), Access::kWrite).Fail();
  const Transfer pending = Begin(flat.Slice(1, 2), Access::kWrite);
  EXPECT_TRUE(WouldWait(flat, Access::kRead));
  pending.Succeed();
  EXPECT_ERROR(flat.Wait(), kUnavailable, "server 1 died");
}

TEST(Transfers, FinishedOnesAreForgottenThoughNobodyWaits) {
  const NDArray flat = NDArray::Empty({10000});
  std::vector<std::weak_ptr<Completion>> finished;
  for (std::int64_t i = 0; i < flat.size(); ++i) {
    const Transfer push = Begin(flat.Slice(i, i + 1), Access::kRead);
    push.Succeed();
    finished.push_back(push.done);
  }
  EXPECT_LE(std::ranges::count_if(finished, [](const auto& done) { return !done.expired(); }), 32);
}

TEST(Transfers, ThreadsShareOneBuffer) {
  const NDArray flat = NDArray::Zeros({4});
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([view = flat.Slice(i, i + 1)]() mutable {
      for (int step = 0; step < 500; ++step) {
        Begin(view, Access::kRead, &view).Succeed();
        view += 1;
      }
    });
  }
  threads.clear();
  EXPECT_THAT(Values(flat), ElementsAre(500, 500, 500, 500));
}

}  // namespace
}  // namespace kvstore
