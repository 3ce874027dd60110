// What a step from GPU memory costs: no copy on the CPU, and few calls. And how it fails over.

#include <bit>

#include "gpu/copy_watch.h"
#include "gpu/helpers.h"
#include "kvstore/interrupt.h"

namespace kvstore {
namespace {

// Keys of every size class, with a gradient and an output on a GPU for each.
struct GpuModel {
  GpuModel(KVStore& kv, const std::vector<std::int64_t>& sizes, DType dtype = DType::kFloat32) {
    for (const std::int64_t size : sizes) {
      keys.emplace_back(std::string(NameOf(dtype)) + std::to_string(keys.size()));
      gradients.push_back(NDArray::Zeros({size}, dtype, gpu(0)));
      weights.push_back(NDArray::Zeros({size}, dtype, gpu(0)));
      bytes += weights.back().nbytes();
    }
    kv.Init(keys, weights);
  }

  void Fill(double value) {
    for (NDArray& gradient : gradients) gradient.Fill(value);
    gradients.back().Wait();
  }
  Future Step(KVStore& kv) const { return kv.PushPull(keys, gradients, weights); }
  bool AllWeightsAre(double value) const {
    return std::ranges::all_of(weights,
                               [&](const NDArray& each) { return bool(AllAre(each, value)); });
  }

  std::vector<Key> keys;
  std::vector<NDArray> gradients;
  std::vector<NDArray> weights;
  std::size_t bytes = 0;
};

std::vector<std::int64_t> MixedSizes() {
  std::vector<std::int64_t> sizes = {6 * kManyBlocks, 1, 9000, 3, 140'000, 5000};
  for (int key = 0; key < 200; ++key) sizes.push_back(5 * key + 1);
  return sizes;
}

// Of a step as a list and one with a call for each key: the model's size, and what the CPU copies.
std::pair<std::size_t, std::size_t> BytesCopiedOnTheCpu(const std::string& van, int threads) {
  const auto watched = std::bit_cast<float>(0x01010101U * CopyWatch::kWatchedByte);
  std::pair<std::size_t, std::size_t> bytes;
  Cluster({.workers = 1, .van = van, .variables = {{"KVSTORE_WORKER_THREADS", threads}}})
      .Run([&](KVStore& kv) {
        GpuModel model(kv, MixedSizes());
        model.Step(kv).Wait();
        model.Fill(watched);
        Rig& rig = Rig::Get();
        rig.host_bytes = rig.unpinned_bytes = 0;
        {
          const CopyWatch watch;
          model.Step(kv).Wait();
          for (std::size_t i = 0; i < model.keys.size(); ++i)
            kv.PushPull(model.keys[i], model.gradients[i], model.weights[i]);
          kv.WaitAll();
        }
        EXPECT_EQ(rig.host_bytes, 4 * model.bytes);
        // The driver would copy those itself.
        bytes = {model.bytes, CopyWatch::bytes() + rig.unpinned_bytes};
        EXPECT_TRUE(model.AllWeightsAre(watched));
      });
  return bytes;
}

TEST(GpuWorker, CopiesNoByteOnTheCpu) {
  if (!Rig::Get().can_pin) GTEST_SKIP() << "nothing can be pinned";
  Rig::Get().refused_pins = 0;
  for (const char* van : {"shm", "tcp"}) {
    for (const int threads : {1, 3})
      EXPECT_EQ(BytesCopiedOnTheCpu(van, threads).second, 0) << van << ", " << threads;
  }
  EXPECT_EQ(Rig::Get().refused_pins, 0);
}

TEST(GpuWorker, StagesWhatComesFromAServerWhoseMemoryCannotBePinned) {
  Rig::Get().pins_read_only = false;
  const auto [model, copied] = BytesCopiedOnTheCpu("shm", 1);
  Rig::Get().pins_read_only = true;
  // Two pulls, but for the short replies that come through a ring.
  EXPECT_GT(copied, 2 * model * 9 / 10);
}

class GpuList : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(All, GpuList, StoreTypes(), ParamName);

TEST_P(GpuList, AListOfSmallKeysTakesAFewCalls) {
  if (!Rig::Get().can_pin) GTEST_SKIP() << "copies are batched only from pinned memory";
  Cluster({.type = GetParam(),
           .workers = 1,
           .variables = {{"KVSTORE_SERVER_THREADS", 1}, {"KVSTORE_WORKER_THREADS", 1}}})
      .Run([](KVStore& kv) {
        kv.SetOptimizer("add");
        GpuModel model(kv, std::vector<std::int64_t>(1000, 256));
        model.Fill(1);
        model.Step(kv).Wait();
        Rig& rig = Rig::Get();
        rig.launches = rig.copy_calls = rig.recordings = 0;
        model.Step(kv).Wait();
        EXPECT_EQ(rig.launches, GetParam() == "device" ? 1 : 0);
        EXPECT_LT(rig.copy_calls, 50);
        EXPECT_LT(rig.recordings, 50);
        EXPECT_TRUE(model.AllWeightsAre(2));
      });
}

TEST(DeviceStore, AListGivesTheBitsOfACallForEachKeyOnTheCpu) {
  const auto train = [](const char* type, Device device, bool as_list) {
    const auto kv = KVStore::Create(type);
    kv->SetOptimizer("adam");
    kv->SetOptimizer(3, "sgd", {{"momentum", 0.9}});
    kv->SetOptimizer(4, "assign", {});
    std::vector<Key> keys;
    std::vector<NDArray> weights;
    for (const std::int64_t size : {0, 1, 1023, 4097, 700, 5000, 3, 140'001, 9}) {
      const int key = static_cast<int>(keys.size());
      weights.push_back(Noise({size}, key, kAllTypes.at(key % 4)).To(device));
      kv->Init(keys.emplace_back(key), weights.back());
    }
    for (int step = 0; step < 3; ++step) {
      std::vector<NDArray> gradients;
      for (const NDArray& weight : weights) {
        // One comes from another GPU than its key's.
        const bool elsewhere = device.is_gpu() && step > 0 && gradients.size() == 5;
        gradients.push_back(
            Noise(weight.shape(), step, weight.dtype()).To(elsewhere ? gpu(2) : device));
      }
      if (as_list) kv->PushPull(keys, gradients, weights);
      for (std::size_t i = 0; !as_list && i < keys.size(); ++i)
        kv->PushPull(keys[i], gradients[i], weights[i]);
    }
    return weights;
  };
  EXPECT_TRUE(
      std::ranges::equal(train("device", gpu(0), true), train("local", cpu(), false), SameBits));
}

TEST(DeviceStore, AListOfHalvesTakesASecondLaunchToRoundThem) {
  const auto kv = KVStore::Create("device");
  kv->SetOptimizer("add");
  GpuModel model(*kv, MixedSizes(), DType::kBFloat16);
  model.Fill(1);
  model.Step(*kv).Wait();
  Rig::Get().launches = 0;
  model.Step(*kv).Wait();
  EXPECT_EQ(Rig::Get().launches, 2);
  EXPECT_TRUE(model.AllWeightsAre(2));
}

// Runs a worker against two servers, of which it can end the first as if that had died.
void WithAMortalServer(const std::string& van,
                       const std::function<void(KVStore&, std::atomic<bool>& dies)>& work) {
  const Cluster job({.workers = 1, .van = van, .variables = {{"KVSTORE_WORKER_THREADS", 2}}});
  std::atomic<bool> dies = false;
  Outcome scheduler = job.StartService(job.Variables("scheduler"));
  Outcome survivor = job.StartService(job.Variables("server", 1));
  Outcome victim = StartNode([&] {
    const InterruptScope scope([&] { return dies.load(); });
    RunServiceRole(job.registry(), job.Variables("server", 0));
  });
  EXPECT_EQ(job.StartWorker(job.Variables("worker", 0), [&](KVStore& kv) { work(kv, dies); }).get(),
            "");
  EXPECT_NE(victim.get(), "");
  EXPECT_EQ(scheduler.get() + survivor.get(), "");
}

TEST(GpuWorker, FailsOverWithTransfersInFlightAndThenLetsGoOfTheDeadServersMemory) {
  for (const char* van : {"shm", "tcp"}) {
    const std::size_t pinned_before = Rig::Get().pinned_bytes;
    WithAMortalServer(van, [](KVStore& kv, std::atomic<bool>& dies) {
      kv.SetOptimizer("add");
      GpuModel model(kv, MixedSizes());
      int total = 0;
      // Steps follow each other with no pause, and each has its own values.
      for (int step = 1, after_death = 0; after_death < 3; ++step) {
        model.Fill(step % 7);
        total += step % 7;
        model.Step(kv);
        if (step == 2) dies = true;
        after_death += kv.num_servers() == 1 ? 1 : 0;
      }
      EXPECT_TRUE(model.AllWeightsAre(total));
    });
    if (van != std::string("shm")) continue;
    EXPECT_TRUE(Eventually([&] { return Rig::Get().pinned_bytes <= pinned_before; }));
  }
}

TEST(FailoverOrder, DoesNotWaitForARunningKernel) {
  WithAMortalServer("shm", [](KVStore& kv, std::atomic<bool>& dies) {
    kv.SetOptimizer("add");
    GpuModel model(kv, MixedSizes());
    model.Fill(1);
    model.Step(kv).Wait();
    // Unpinning the dead server's memory would wait for it.
    Gate gate(gpu(3));
    dies = true;
    ASSERT_TRUE(Eventually([&] { return kv.num_servers() == 1; }));
    model.Step(kv).Wait();
    gate.Open();
    EXPECT_TRUE(model.AllWeightsAre(2));
  });
}

}  // namespace
}  // namespace kvstore
