// Join, the collective calls, and workers whose amounts of work differ.

#include <filesystem>
#include <latch>
#include <map>
#include <thread>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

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

// Calls that only one of three workers makes, as under `if (rank == 0)`.
class LoneCall : public testing::Test {
 protected:
  static constexpr int kSteps = 10;
  using Work = Cluster::Work;

  static void Train(KVStore& kv, int steps) {
    const NDArray one = Make({1}, {1});
    kv.SetOptimizer("add");
    kv.Init("w", one * 0);
    for (int step = 0; step < steps; ++step) kv.PushPull("w", Make({1}, {1}), one).Wait();
  }

  // Worker `caller` makes `call` after three steps, and every worker ends with `ending`. Returns
  // the scheduler's verdict, which the caller must have had too.
  static std::string Verdict(
      ClusterOptions options, int caller, const Work& call, const Work& ending = [](KVStore&) {}) {
    options.workers = 3;
    const std::vector<std::string> outcomes = Cluster(options).Try([&](KVStore& kv) {
      Train(kv, 3);
      if (kv.rank() == caller) call(kv);
      Train(kv, kSteps - 3);
      // This waits for the others' goodbyes, so the caller is there to hear the verdict.
      if (kv.rank() == caller) kv.Barrier();
      ending(kv);
    });
    EXPECT_EQ(outcomes[caller], outcomes[3]);
    return outcomes[3];
  }

  const ScratchFolder folder_;
  const std::string path_ = folder_ / "model";
  const Work save_ = [this](KVStore& kv) { kv.Save(path_); };
};

TEST_F(LoneCall, FailsTheJobWhenTheOthersCloseAndSavesNothing) {
  const std::map<std::string, Work> calls = {
      {"Save()", save_},
      {"Load()", [&](KVStore& kv) { kv.Load(path_); }},
      {"Barrier()", [](KVStore& kv) { kv.Barrier(); }},
      {"Allreduce(float32[1], sum)", [](KVStore& kv) { kv.Allreduce(Make({1}, {1})); }},
      {"Broadcast(float32[1], root 1)", [](KVStore& kv) { kv.Broadcast(Make({1}, {1}), 1); }},
      {"SaveEvery()", [&](KVStore& kv) { kv.SaveEvery(3, 3, path_); }}};
  for (const char* policy : {"fail", "wait", "shrink"}) {
    for (const auto& [name, call] : calls) {
      EXPECT_THAT(Verdict({.variables = {{"KVSTORE_ON_WORKER_DEATH", policy}}}, 1, call),
                  AllOf(HasSubstr("worker 1 called " + name + " after 3 steps, but workers 0, 2"),
                        HasSubstr("Make every collective call on every worker")));
    }
  }
  EXPECT_FALSE(std::filesystem::exists(path_));
}

TEST_F(LoneCall, IsNotExcusedByAJoinThatOnlyOneSideMakes) {
  const Work join = [](KVStore& kv) { kv.Join(); };
  const Work join_and_save = [&](KVStore& kv) {
    kv.Join();
    kv.Join();
    kv.Save(path_);
  };
  EXPECT_THAT(Verdict({}, 0, save_, join), HasSubstr("worker 0 called Save() after 3 steps"));
  EXPECT_THAT(Verdict({}, 0, join_and_save), HasSubstr("worker 0 called Save() after 3 steps"));
  EXPECT_FALSE(std::filesystem::exists(path_));
}

TEST_F(LoneCall, PeriodicSaveFailsWhenTheOthersReachTheirLastCall) {
  for (const char* type : {"dist_sync", "dist_async"}) {
    EXPECT_THAT(Verdict(
                    {.type = type}, 0, [&](KVStore& kv) { kv.SaveEvery(3, 3, path_); }, save_),
                HasSubstr("worker 0 called SaveEvery() after 3 steps"));
  }
  EXPECT_FALSE(std::filesystem::exists(path_));
}

TEST_F(LoneCall, ThatMeetsTheOthersLastCallFailsWhenItsCallerTrainsOn) {
  for (const char* type : {"dist_sync", "dist_async", "dist_ssp"}) {
    EXPECT_THAT(Verdict({.type = type}, 2, save_, save_),
                HasSubstr("worker 2 called Save(), waited there while workers 0"));
    Cluster({.workers = 1}).Run([&](KVStore& kv) {
      kv.Load(path_);
      kv.Init("w", Make({1}, {0}));
      EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 2 * kSteps + 3);
    });
  }
}

TEST_F(LoneCall, IsNotHiddenBySkipsThatLevelTheSteps) {
  const Work level_and_save = [&](KVStore& kv) {
    kv.Join();
    for (auto step = kv.Resume({"w"}).steps; step < kSteps; ++step) kv.Skip("w");
    kv.Join();
    kv.Save(path_);
  };
  EXPECT_THAT(Verdict({}, 0, level_and_save, level_and_save), HasSubstr("then trained on alone"));
}

TEST_F(LoneCall, AsynchronousOneFailsOnlyIfItsCallerTrainsOn) {
  for (const char* type : {"dist_async", "dist_ssp"}) {
    EXPECT_THAT(Verdict({.type = type}, 0, save_), HasSubstr("and then trained on alone"));
    Cluster({.type = type}).Run([&](KVStore& kv) {
      Train(kv, kv.rank() == 0 ? 3 : kSteps);
      if (kv.rank() == 0) kv.Save(path_);
    });
  }
}

TEST_F(LoneCall, WorksAfterTheLastStep) {
  // Worker 0 is the short one where all meet first.
  const std::vector<std::pair<int, Work>> endings = {{kSteps, [](KVStore&) {}},
                                                     {kSteps + 2, [](KVStore&) {}},
                                                     {3, [](KVStore& kv) { kv.Join(); }},
                                                     {3, [](KVStore& kv) { kv.Barrier(); }}};
  for (const auto& ending : endings) {
    std::filesystem::remove_all(path_);
    Cluster().Run([&](KVStore& kv) {
      Train(kv, kv.rank() == 0 ? ending.first : kSteps);
      ending.second(kv);
      if (kv.rank() != 0) return;
      kv.Init("note", Make({1}, {0}));
      kv.Push("note", Make({1}, {1}));
      kv.Save(path_);
    });
    EXPECT_TRUE(std::filesystem::exists(path_));
  }
}

TEST_F(LoneCall, WorksAfterSkipsInPlaceOfTheLastSteps) {
  Cluster().Run([&](KVStore& kv) {
    Train(kv, kv.rank() == 0 ? 3 : kSteps);
    if (kv.rank() != 0) return;
    for (int step = 3; step < kSteps; ++step) kv.Skip("w");
    kv.Save(path_);
  });
}

TEST_F(LoneCall, WorksAfterALoadHasLevelledUnevenWorkers) {
  Cluster().Run([&](KVStore& kv) {
    Train(kv, 1);
    kv.Save(path_);
    Train(kv, kv.rank() == 0 ? kSteps : 3);
    kv.Barrier();
    kv.Load(path_);
    Train(kv, 5);
    if (kv.rank() == 0) kv.Save(path_);
  });
}

TEST_F(LoneCall, WorkerThatHasJoinedMayGoOnAlone) {
  Cluster().Run([&](KVStore& kv) {
    Train(kv, kv.rank() == 0 ? 3 : kSteps);
    if (kv.rank() != 0) return;
    kv.Join();
    for (int epoch = 0; epoch < 2; ++epoch) {
      Train(kv, 1);
      kv.Save(path_);
    }
  });
}

TEST_F(LoneCall, MostWorkersMayGoOnAfterTheFurthestHasClosed) {
  Cluster({.workers = 3}).Run([&](KVStore& kv) {
    Train(kv, kv.rank() == 2 ? kSteps : 3);
    kv.Barrier();
    if (kv.rank() == 2) return;
    Train(kv, 3);
    kv.Save(path_);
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
