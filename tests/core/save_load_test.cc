// Save, SaveEvery, Load and Resume. tests/checkpoint has the files, and tests/jobs the deaths.

#include <filesystem>
#include <fstream>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

using testing::ElementsAre;

const std::vector<Key> kKeys = {"large", "half", "unsplit", "count", "empty"};

std::vector<NDArray> Model(int seed) {
  return {Noise({kManyBlocks}, seed), Noise({3, 5}, seed, DType::kBFloat16), Noise({150'000}, seed),
          NDArray::Full({}, 1, DType::kInt64), NDArray::Zeros({0, 4})};
}

void SetUpModel(KVStore& kv) {
  kv.SetOptimizer("adam", {{"amsgrad", true}});
  kv.SetOptimizer("count", "add", {});
  const std::vector<NDArray> model = Model(0);
  for (std::size_t i = 0; i < kKeys.size(); ++i) kv.Init(kKeys[i], model[i], {.unsplit = i == 2});
}

// Trains from where the store says, and returns the weights.
std::vector<NDArray> TrainUntil(KVStore& kv, int steps) {
  for (auto step = static_cast<int>(kv.Resume(kKeys).steps); step < steps; ++step) {
    kv.SetLearningRate(0.1 / (1 + step));
    kv.Push(kKeys, Model(1 + step * kv.num_workers() + kv.rank()));
  }
  std::vector<NDArray> weights = Model(0);
  kv.Pull(kKeys, weights).Wait();
  return weights;
}

void ExpectSameBits(const std::vector<NDArray>& a, const std::vector<NDArray>& b) {
  for (std::size_t i = 0; i < kKeys.size(); ++i)
    EXPECT_TRUE(SameBits(a.at(i), b.at(i))) << kKeys[i].name();
}

class Checkpoints : public testing::TestWithParam<std::string> {
 protected:
  // One worker, so that every type gives the same bits.
  Cluster Job(int servers = 2) const {
    return Cluster({.type = GetParam(), .workers = 1, .servers = servers});
  }

  ScratchFolder folder_;
  const std::string path_ = folder_ / "model";
};

INSTANTIATE_TEST_SUITE_P(EveryType, Checkpoints,
                         testing::Values("local", "dist_sync", "dist_async"));

TEST_P(Checkpoints, TrainingGoesOnWithTheSameBitsWhetherInitComesBeforeLoadOrAfter) {
  std::vector<NDArray> undisturbed;
  Cluster({.workers = 1, .servers = 3}).Run([&](KVStore& kv) {
    SetUpModel(kv);
    TrainUntil(kv, 3);
    kv.Save(path_, std::string("at\0 3", 5));
    undisturbed = TrainUntil(kv, 6);
  });
  for (const bool init_first : {true, false}) {
    Job(init_first ? 1 : 2).Run([&](KVStore& kv) {
      if (init_first) SetUpModel(kv);
      EXPECT_EQ(kv.Load(path_), std::string("at\0 3", 5));
      SetUpModel(kv);
      EXPECT_EQ(kv.Resume(kKeys).steps, 3);
      ExpectSameBits(TrainUntil(kv, 6), undisturbed);
    });
  }
}

TEST_P(Checkpoints, LoadTurnsARunningStoreBackAndLeavesOtherKeys) {
  Job().Run([&](KVStore& kv) {
    SetUpModel(kv);
    TrainUntil(kv, 1);
    kv.Save(path_);
    kv.Init("later", Make({1}, {7}));
    const std::vector<NDArray> first_time = TrainUntil(kv, 3);
    EXPECT_EQ(kv.Load(path_), "");
    EXPECT_EQ(Pulled(kv, "count", {}, DType::kInt64).Item(), 2);
    ExpectSameBits(TrainUntil(kv, 3), first_time);
    EXPECT_EQ(Pulled(kv, "later", {1}).Item(), 7);
    EXPECT_EQ(kv.Resume(kKeys).collective_calls, 2);
    EXPECT_ERROR(kv.Resume({"later", "half"}), kFailedPrecondition,
                 "key 'half' has had 3 steps, but key 'later' 0");
  });
}

TEST_P(Checkpoints, KeyMayBeSplitInAnotherWayThanItWasSaved) {
  const NDArray value = Noise({kManyBlocks}, 1);
  for (const bool saved_unsplit : {true, false}) {
    Job().Run([&](KVStore& kv) {
      kv.Init("w", value, {.unsplit = saved_unsplit});
      kv.Save(path_);
    });
    Job().Run([&](KVStore& kv) {
      kv.Init("w", value * 0, {.unsplit = !saved_unsplit});
      kv.Load(path_);
      EXPECT_TRUE(SameBits(Pulled(kv, "w", {kManyBlocks}), value));
    });
  }
}

TEST_P(Checkpoints, RefusedLoadChangesNothing) {
  Job().Run([&](KVStore& kv) {
    kv.Init({"a", "b"}, {NDArray::Zeros({kManyBlocks}), Make({2}, {0, 0})});
    kv.Save(path_);
  });
  Job().Run([&](KVStore& kv) {
    kv.Init({"a", "b"}, {NDArray::Full({kManyBlocks}, 1), Make({3}, {1, 1, 1})});
    EXPECT_ERROR(kv.Load(folder_ / "nothing"), kNotFound, "nothing");
    EXPECT_REFUSED(kv.Load(""), "not a path");
    EXPECT_REFUSED(kv.Load(path_),
                   "key 'b' is float32[3] in the store, but float32[2] in the checkpoint");
    EXPECT_EQ(Sum(Pulled(kv, "a", {kManyBlocks})), kManyBlocks);
  });

  std::filesystem::path part;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path_)) {
    if (entry.path().extension() == ".safetensors") part = entry.path();
  }
  std::fstream(part, std::ios::in | std::ios::out).seekp(-1, std::ios::end) << '!';
  Job().Run([&](KVStore& kv) {
    kv.Init("a", NDArray::Full({kManyBlocks}, 1));
    EXPECT_ERROR(kv.Load(path_), kDataLoss, part.filename().string());
    EXPECT_EQ(Sum(Pulled(kv, "a", {kManyBlocks})), kManyBlocks);
  });
}

TEST_P(Checkpoints, BadCallsAreRefused) {
  Job().Run([&](KVStore& kv) {
    EXPECT_REFUSED(kv.Save(path_, std::string((8 << 20) + 1, 'x')), "under 8 MiB");
    EXPECT_REFUSED(kv.SaveEvery(0, 1, path_), "period of 1 or more");
    EXPECT_EQ(kv.Resume({}).steps, 0);
    EXPECT_ERROR(kv.Resume({"w"}), kNotFound, "Call Init");
    EXPECT_FALSE(kv.restarted());
    kv.Save(path_, std::string(8 << 20, 'x'));
    EXPECT_EQ(kv.Load(path_).size(), 8 << 20);
  });
}

TEST(Checkpoint, EveryWorkerGetsRankZerosBlobOrTheStoragesError) {
  const ScratchFolder folder;
  std::ofstream(folder / "file") << "in the way";
  Cluster({.workers = 3}).Run([&](KVStore& kv) {
    const NDArray value = Make({1}, {1});
    kv.SetOptimizer("add");
    kv.Init("w", value);
    EXPECT_THROW(kv.Save(folder / "file"), Error);
    // Nobody waits: Save must.
    kv.Push("w", value);
    kv.Save(folder / "model", "from " + std::to_string(kv.rank()));
    kv.Push("w", value);
    EXPECT_EQ(kv.Load(folder / "model"), "from 0");
    kv.PushPull("w", Make({1}, {10}), value);
    EXPECT_EQ(value.Item(), 34);
  });
}

TEST(Checkpoint, PeriodicSaveNeedsNoCallFromWorkersThatHaveRunOut) {
  const ScratchFolder folder;
  Cluster({.workers = 3}).Run([&](KVStore& kv) {
    const NDArray one = Make({1}, {1});
    kv.SetOptimizer("add");
    kv.Init("w", one * 0);
    std::vector<int> saved_at;
    for (int step = 0; step < (kv.rank() == 2 ? 10 : 5); ++step) {
      if (kv.SaveEvery(4, step, folder / "model", std::to_string(step))) saved_at.push_back(step);
      kv.Push("w", one);
    }
    if (kv.rank() == 0) kv.Join();
    kv.Barrier();
    EXPECT_EQ(saved_at, (kv.rank() == 2 ? std::vector{4, 8} : std::vector{4}));
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 20);
    EXPECT_EQ(kv.Load(folder / "model"), "8");
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 18);
  });
}

TEST(Checkpoint, CollectiveCallsWorkAlikeUnderEveryPolicy) {
  for (const char* policy : {"wait", "shrink"}) {
    Cluster({.workers = 3, .variables = {{"KVSTORE_ON_WORKER_DEATH", policy}}})
        .Run([](KVStore& kv) {
          const NDArray array = Make({2}, {1, 10}) * (kv.rank() + 1);
          kv.Broadcast(array, 1);
          kv.Allreduce(array);
          EXPECT_THAT(Values(array), ElementsAre(6, 60));
          if (kv.rank() == 2) return;
          EXPECT_ERROR(kv.Broadcast(array, 2), kFailedPrecondition, "worker 2 has closed");
        });
  }
}

}  // namespace
}  // namespace kvstore
