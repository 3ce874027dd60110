// Several workers pushing to one store.

#include <latch>
#include <thread>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

using testing::Each;

class Rounds : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(EveryVan, Rounds, testing::Values("shm", "tcp", "zmq", "memory"),
                         [](const auto& info) { return info.param; });

constexpr int kSteps = 4;

NDArray Gradient(std::int64_t size, int step, int rank) { return Noise({size}, 10 * step + rank); }

TEST_P(Rounds, SyncGivesTheSameBitsOnAnyNumberOfServers) {
  const std::vector<std::int64_t> sizes = {1, 777, kManyBlocks};
  const Options adam = {{"lr", 0.1}, {"weight_decay", 0.01}};
  // One process, pushing the sum in rank order.
  const auto reference = KVStore::Create("local");
  reference->SetOptimizer("adam", adam);
  for (const std::int64_t size : sizes) {
    reference->Init(size, Noise({size}, 99));
    for (int step = 0; step < kSteps; ++step) {
      reference->Push(size,
                      Gradient(size, step, 0) + Gradient(size, step, 1) + Gradient(size, step, 2));
    }
  }
  for (const int servers : {1, 2, 3}) {
    Cluster({.workers = 3, .servers = servers, .van = GetParam()}).Run([&](KVStore& kv) {
      kv.SetOptimizer("adam", adam);
      // Only rank 0's value counts.
      for (const std::int64_t size : sizes) kv.Init(size, Noise({size}, 99 + kv.rank()));
      for (int step = 0; step < kSteps; ++step) {
        // Another worker is last in each step.
        if (step % 3 == kv.rank()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        for (const std::int64_t size : sizes) kv.Push(size, Gradient(size, step, kv.rank()));
        kv.WaitAll();
      }
      for (const std::int64_t size : sizes) {
        EXPECT_TRUE(SameBits(Pulled(kv, size, {size}), Pulled(*reference, size, {size})))
            << size << " elements on " << servers << " servers";
      }
    });
  }
}

TEST_P(Rounds, ArraysThatTheStoreAllocatesWorkLikeOthersAndOutliveIt) {
  std::array<NDArray, 2> kept;
  Cluster({.van = GetParam()}).Run([&](KVStore& kv) {
    EXPECT_REFUSED(kv.Allocate({-1}), "negative extent");
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They abort instead.
    EXPECT_ERROR(kv.Allocate({std::int64_t{1} << 50}), kResourceExhausted, "out of memory");
#endif
    EXPECT_EQ(kv.Allocate({0, 3}, DType::kInt64).shape(), (Shape{0, 3}));
    kv.SetOptimizer("add");
    // One of the two begins at an odd element.
    NDArray array = kv.Allocate({kManyBlocks + 1}).Slice(kv.rank(), kv.rank() + kManyBlocks);
    array.CopyFrom(Gradient(kManyBlocks, 0, 0));
    kv.Init("w", NDArray::Zeros({kManyBlocks}));
    kv.PushPull("w", array, array);
    kv.Allreduce(array);
    kept.at(kv.rank()) = array;
  });
  for (const NDArray& each : kept) EXPECT_TRUE(SameBits(each, Gradient(kManyBlocks, 0, 0) * 4));
}

TEST_P(Rounds, ConcurrentAsyncPushesAllCount) {
  Cluster({.type = "dist_async", .workers = 4, .van = GetParam()}).Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    const NDArray small = NDArray::Full({3}, kv.rank() + 1, DType::kInt64);
    const NDArray large = NDArray::Full({kManyBlocks}, kv.rank() + 1);
    const NDArray out = NDArray::Empty({kManyBlocks});
    kv.Init({"small", "large"}, {small * 0, large * 0});
    for (int i = 0; i < 500; ++i) {
      kv.Push("small", small);
      if (i % 25 == 0) kv.PushPull("large", large, out);
    }
    kv.Barrier();
    EXPECT_THAT(Values(Pulled(kv, "small", {3}, DType::kInt64)), Each(500 * 10));
    EXPECT_TRUE(
        SameBits(Pulled(kv, "large", {kManyBlocks}), NDArray::Full({kManyBlocks}, 20 * 10)));
  });
}

TEST_P(Rounds, UnsplitKeyIsNeverReadHalfUpdated) {
  Cluster({.type = "dist_async", .van = GetParam()}).Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    const NDArray ones = NDArray::Full({1'000'000}, 1);
    const NDArray out = NDArray::Empty(ones.shape());
    kv.Init("w", ones, {.unsplit = true});
    for (int i = 0; i < 10; ++i) {
      kv.PushPull("w", ones, out);
      EXPECT_EQ(Sum(out), out.Read<float>()[0] * 1e6);
    }
  });
}

TEST_P(Rounds, OppositeOrdersFinishUnderATinyQueueBudget) {
  Cluster({.van = GetParam(), .variables = {{"KVSTORE_QUEUE_BYTES", 1}}}).Run([](KVStore& kv) {
    constexpr int kKeys = 12;
    const auto shape = [](int key) { return Shape{key % 2 == 0 ? 10 : kManyBlocks}; };
    std::vector<NDArray> arrays;
    for (int key = 0; key < kKeys; ++key)
      kv.Init(key, arrays.emplace_back(NDArray::Full(shape(key), key)));
    for (int step = 0; step < 3; ++step) {
      for (int i = 0; i < kKeys; ++i) {
        const int key = kv.rank() == 0 ? i : kKeys - 1 - i;
        kv.PushPull(key, arrays[key], arrays[key]);
      }
    }
    for (int key = 0; key < kKeys; ++key) {
      EXPECT_TRUE(SameBits(arrays[key], NDArray::Full(shape(key), 8 * key)));
    }
  });
}

TEST(Round, CountsWorkersAndNotPushes) {
  std::latch pushed_twice(1);
  Cluster().Run([&](KVStore& kv) {
    kv.Init("w", Make({1}, {0}));
    const NDArray first = Make({1}, {1. + kv.rank()});
    const NDArray second = first * 10;
    if (kv.rank() == 1) pushed_twice.wait();
    const Future future = kv.PushPull("w", first, first);
    kv.PushPull("w", second, second);
    if (kv.rank() == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      EXPECT_FALSE(future.Ready());
      pushed_twice.count_down();
    }
    EXPECT_EQ(first.Item(), 3);
    EXPECT_EQ(second.Item(), 30);
  });
}

TEST(Round, SkipIsNotAPushOfZeros) {
  Cluster({.workers = 3}).Run([](KVStore& kv) {
    kv.SetOptimizer("sgd", {{"lr", 1}, {"momentum", 0.5}, {"mean", true}});
    kv.Init("w", Make({1}, {0}));
    if (kv.rank() == 0) {
      kv.Skip("w");
    } else {
      kv.Push("w", Make({1}, {4. * kv.rank()}));
    }
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), -6);
    kv.Skip("w");
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), -6);
    kv.Push("w", Make({1}, {0}));
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), -9);
  });
}

TEST(Round, HalfTypesAreSummedInFloat32) {
  Cluster({.workers = 3}).Run([](KVStore& kv) {
    // In float16, 2048 + 1 is 2048.
    const NDArray value = Make({1}, {kv.rank() == 0 ? 2048. : 1.}, DType::kFloat16);
    kv.Init("w", value);
    kv.PushPull("w", value, value);
    EXPECT_EQ(value.Item(), 2050);
  });
}

TEST(Round, LowestContributingRankSetsTheHyperparameters) {
  Cluster({.workers = 3}).Run([](KVStore& kv) {
    kv.SetOptimizer("sgd", {{"lr", 1 << kv.rank()}});
    kv.Init("w", Make({1}, {0}));
    kv.Push("w", Make({1}, {1}));
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), -3);
    kv.rank() == 0 ? kv.Skip("w") : kv.Push("w", Make({1}, {1}));
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), -3 - 2 * 2);
  });
}

TEST(Async, NewestSettingWins) {
  Cluster({.type = "dist_async"}).Run([](KVStore& kv) {
    const NDArray one = Make({1}, {1});
    kv.SetOptimizer("sgd", {{"lr", 1}});
    kv.Init("w", one * 0);
    const auto in_turn = [&](int rank, const std::function<void()>& action) {
      kv.Barrier();
      if (kv.rank() == rank) action();
    };
    in_turn(1, [&] {
      for (const double lr : {7, 8, 9, 10}) kv.SetLearningRate(lr);
      kv.Push("w", one);
    });
    in_turn(0, [&] { kv.Push("w", one); });
    in_turn(0, [&] {
      kv.SetLearningRate(100);
      kv.Push("w", one);
    });
    in_turn(1, [&] { kv.Push("w", one); });
    kv.Barrier();
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), -220);
  });
}

TEST(Async, RefusesAPushWithNoOptimizer) {
  Cluster({.type = "dist_async", .workers = 1}).Run([](KVStore& kv) {
    kv.Init("w", Make({1}, {5}));
    EXPECT_ERROR(kv.Push("w", Make({1}, {1})), kFailedPrecondition, "Call SetOptimizer first");
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 5);
  });
}

TEST(Init, MismatchFailsOnlyItsCaller) {
  Cluster().Run([](KVStore& kv) {
    if (kv.rank() == 1) {
      EXPECT_REFUSED(kv.Init("w", NDArray::Zeros({3})), "exists as float32[2], but Init got");
    }
    kv.Init("w", Make({2}, {1, 2}) + kv.rank());
    EXPECT_THAT(Values(Pulled(kv, "w", {2})), testing::ElementsAre(1, 2));
  });
}

TEST(Init, KeyThatRankZeroNeverMakesIsAnErrorAndNoHang) {
  Cluster().Run([](KVStore& kv) {
    if (kv.rank() == 1) {
      EXPECT_ERROR(kv.Init("typo", Make({1}, {1})), kNotFound,
                   "entered Join or a collective call without calling Init");
    }
    kv.Barrier();
    if (kv.rank() == 1) {
      EXPECT_ERROR(kv.Init("typo", Make({1}, {1})), kNotFound, "worker 0, which has closed");
    }
  });
}

}  // namespace
}  // namespace kvstore
