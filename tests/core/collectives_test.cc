// Join, the collective calls, and workers whose amounts of work differ.

#include <latch>
#include <thread>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

using testing::ElementsAre;

TEST(Uneven, TwoEpochsOfTenTenAndThirteenBatches) {
  Cluster({.workers = 3}).Run([](KVStore& kv) {
    kv.SetOptimizer("add", {{"mean", true}});
    const NDArray gradient = NDArray::Full({kManyBlocks}, 3 * (kv.rank() + 1));
    const NDArray weight = NDArray::Zeros({kManyBlocks});
    kv.Init("w", weight);
    // Ten rounds have the mean of 3, 6 and 9, and three the last worker's 9.
    constexpr int kPerEpoch = 10 * 6 + 3 * 9;
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (int batch = 0; batch < (kv.rank() == 2 ? 13 : 10); ++batch) {
        kv.PushPull("w", gradient, weight);
      }
      kv.Barrier();
      const int last_seen = kPerEpoch * epoch + (kv.rank() == 2 ? kPerEpoch : 60);
      EXPECT_TRUE(SameBits(weight, NDArray::Full({kManyBlocks}, last_seen)));
      EXPECT_EQ(Sum(Pulled(kv, "w", {kManyBlocks})), 1. * kPerEpoch * (epoch + 1) * kManyBlocks);
    }
  });
}

TEST(Uneven, OthersGoOnAfterAWorkerCloses) {
  Cluster({.workers = 3}).Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    const NDArray one = Make({1}, {1});
    kv.Init("w", one * 0);
    for (int batch = 0; batch < (kv.rank() == 0 ? 2 : 5); ++batch) kv.Push("w", one);
    if (kv.rank() == 0) return;
    kv.Barrier();
    kv.Push("w", one);
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 2 + 6 + 6);
    kv.Allreduce(one);
    EXPECT_EQ(one.Item(), 2);
    EXPECT_ERROR(kv.Broadcast(one, 0), kFailedPrecondition, "worker 0 has closed");
  });
}

TEST(Uneven, QueuedPushesOfDifferentKeysDoNotBlockJoin) {
  Cluster().Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    const NDArray one = Make({1}, {1});
    kv.Init({0, 1}, {one * 0, one * 0});
    for (int i = 0; i < 3; ++i) kv.Push(kv.rank(), one);
    kv.Join();
    EXPECT_EQ(Pulled(kv, 1 - kv.rank(), {1}).Item(), 3);
  });
}

TEST(Uneven, QueuedPullSeesItsOwnRoundThoughOthersRunOn) {
  Cluster().Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    const NDArray ones = NDArray::Full({kManyBlocks}, 1);
    const NDArray out = NDArray::Empty({kManyBlocks});
    kv.Init("w", ones * 0);
    for (int i = 0; i < (kv.rank() == 0 ? 1 : 8); ++i) kv.Push("w", ones);
    kv.Pull("w", out);
    kv.Join();
    EXPECT_TRUE(SameBits(out, ones * (kv.rank() == 0 ? 2 : 9)));
  });
}

TEST(Uneven, JoinOfOneMeetsTheCollectiveOfAnother) {
  Cluster().Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    const NDArray one = Make({1}, {1});
    kv.Init("w", one * 0);
    if (kv.rank() == 0) kv.Join();
    kv.Push("w", one).Wait();
    kv.Barrier();
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 2);
  });
}

TEST(Uneven, JoinOutlastsTheTimeoutWhileOthersWork) {
  Cluster({.variables = {{"KVSTORE_TIMEOUT", 2}}}).Run([](KVStore& kv) {
    kv.Init("w", Make({1}, {0}));
    for (int i = 1; kv.rank() == 1 && i <= 30; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      kv.Push("w", Make({1}, {1. * i})).Wait();
    }
    kv.Join();
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 30);
  });
}

class Collectives : public testing::TestWithParam<const char*> {
 protected:
  Cluster cluster_{{.type = GetParam(), .workers = 3}};
};

INSTANTIATE_TEST_SUITE_P(Distributed, Collectives, testing::Values("dist_sync", "dist_async"),
                         [](const auto& info) { return info.param; });

TEST_P(Collectives, AllreduceSumsAndFindsExtremes) {
  cluster_.Run([](KVStore& kv) {
    // The store's optimizer has no say in them.
    kv.SetOptimizer("sgd", {{"lr", 5}, {"mean", true}});
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kInt64}) {
      const auto reduced = [&](ReduceOp op) {
        const NDArray array = Make({2}, {kv.rank() + 1., -2. * kv.rank() - 1}, dtype);
        kv.Allreduce(array, op);
        return Values(array);
      };
      EXPECT_THAT(reduced(ReduceOp::kSum), ElementsAre(6, -9));
      EXPECT_THAT(reduced(ReduceOp::kMin), ElementsAre(1, -5));
      EXPECT_THAT(reduced(ReduceOp::kMax), ElementsAre(3, -1));
    }
    for (const std::int64_t size : {kManyBlocks, std::int64_t{0}, 2 * kManyBlocks}) {
      const NDArray array = Noise({size}, kv.rank());
      kv.Allreduce(array);
      EXPECT_TRUE(SameBits(array, Noise({size}, 0) + Noise({size}, 1) + Noise({size}, 2)));
    }
  });
}

TEST_P(Collectives, BroadcastCopiesTheRoots) {
  cluster_.Run([](KVStore& kv) {
    for (int root = 0; root < 3; ++root) {
      const NDArray array = Noise({kManyBlocks}, kv.rank());
      kv.Broadcast(array, root);
      EXPECT_TRUE(SameBits(array, Noise({kManyBlocks}, root)));
    }
  });
}

TEST_P(Collectives, BarrierHoldsEveryoneBack) {
  std::atomic<int> arrived = 0;
  cluster_.Run([&](KVStore& kv) {
    for (int round = 1; round <= 20; ++round) {
      if (round % 3 == kv.rank()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      ++arrived;
      kv.Barrier();
      EXPECT_GE(arrived, 3 * round);
    }
  });
}

TEST_P(Collectives, DifferentCallsFailOnEveryWorkerAndTheJobGoesOn) {
  cluster_.Run([](KVStore& kv) {
    const NDArray array = NDArray::Full({kv.rank() == 2 ? 4 : 3}, 1);
    EXPECT_ERROR(kv.Allreduce(array), kFailedPrecondition,
                 "worker 0 called Allreduce(float32[3], sum), but worker 2 called "
                 "Allreduce(float32[4], sum)");
    kv.Allreduce(array.Slice(0, 3));
    EXPECT_EQ(array.Read<float>()[0], 3);
  });
}

}  // namespace
}  // namespace kvstore
