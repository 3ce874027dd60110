// Nodes that work on several threads.

#include <atomic>
#include <latch>
#include <mutex>
#include <set>
#include <thread>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

constexpr std::int64_t kSize = 4 * kManyBlocks;
constexpr std::int64_t kIds = 40'000;

Options Threads(int server, int worker) {
  return {{"KVSTORE_SERVER_THREADS", server}, {"KVSTORE_WORKER_THREADS", worker}};
}

// Every kind of key. Ids repeat, so the order of their rows shows in the bits.
std::vector<NDArray> Train(ClusterOptions options) {
  const bool has_rounds = options.type != "dist_async";
  // Without rounds, only sums that are exact give the same bits in any order.
  const auto noise = [&](Shape shape, int seed) {
    return has_rounds ? Noise(std::move(shape), seed) : CoarseNoise(std::move(shape), seed);
  };
  std::vector<NDArray> results;
  Cluster(std::move(options)).Run([&](KVStore& kv) {
    kv.SetOptimizer(has_rounds ? "adam" : "add");
    kv.SetCompression("coded", "2bit", {});
    kv.Init(
        {"w", "coded", "half", "matrix", "small"},
        {NDArray::Zeros({kSize}), NDArray::Zeros({kSize}), NDArray::Zeros({kSize}, DType::kFloat16),
         NDArray::Zeros({kIds, 16}), NDArray::Zeros({3})});
    kv.InitTable("t", {.dim = 16});
    for (int step = 0; step < 2; ++step) {
      const int seed = 2 * step + kv.rank();
      const NDArray dense = noise({kSize}, seed);
      kv.Push({"w", "coded", "half", "small"},
              {dense, dense, dense.AsType(DType::kFloat16), noise({3}, seed)});
      const NDArray rows = noise({kIds, 16}, seed);
      kv.PushRows({"t", "matrix"},
                  {RandomIds(kIds, kIds / 4, seed),
                   RandomUniform({kIds}, 0, kIds - 1, seed).AsType(DType::kInt32)},
                  {rows, rows});
    }
    kv.Barrier();
    if (kv.rank() != 0) return;
    results = {Pulled(kv, "w", {kSize}),
               Pulled(kv, "coded", {kSize}),
               Pulled(kv, "half", {kSize}, DType::kFloat16),
               Pulled(kv, "matrix", {kIds, 16}),
               Pulled(kv, "small", {3}),
               PulledRows(kv, "t", RandomIds(kIds, kIds / 4, 9), 16)};
  });
  return results;
}

TEST(Threads, AnyNumberGivesTheBitsOfOne) {
  for (const char* type : {"dist_sync", "dist_async", "local"}) {
    const std::vector<NDArray> of_one = Train({.type = type, .variables = Threads(1, 1)});
    ASSERT_GT(Norm(of_one.at(5)), 0);
    EXPECT_TRUE(
        std::ranges::equal(Train({.type = type, .variables = Threads(2, 4)}), of_one, SameBits))
        << type;
    EXPECT_TRUE(std::ranges::equal(Train({.type = type, .van = "tcp", .variables = Threads(5, 2)}),
                                   of_one, SameBits))
        << type;
  }
}

// How many threads of its server run the updates of a job's one key.
std::size_t CountUpdatingThreads(const std::string& van, Options variables) {
  std::mutex mutex;
  std::set<std::thread::id> seen;
  Registry registry;
  registry.AddUpdater("watch", {.update = [&](UpdateArgs&) {
                        const std::lock_guard lock(mutex);
                        seen.insert(std::this_thread::get_id());
                      }});
  Cluster({.workers = 1,
           .servers = 1,
           .van = van,
           .variables = std::move(variables),
           .registry = registry})
      .Run([](KVStore& kv) {
        kv.SetOptimizer("watch");
        kv.Init("w", NDArray::Zeros({kSize}));
        kv.Push("w", NDArray::Zeros({kSize})).Wait();
      });
  return seen.size();
}

TEST(Threads, AServerUsesAsManyAsItIsGivenWhateverItsWorkersHave) {
  EXPECT_EQ(CountUpdatingThreads("shm", Threads(3, 1)), 3);
  EXPECT_EQ(CountUpdatingThreads("shm", Threads(2, 5)), 2);
  // As behind a forwarder, where there is no second port.
  const ReservedPort port;
  EXPECT_EQ(CountUpdatingThreads("tcp", Threads(4, 1).Set("PORT", port.number())), 4);
}

TEST(Threads, AJobWhoseVanHasNoLanesWorksOnOne) {
  EXPECT_EQ(CountUpdatingThreads("memory", Threads(3, 3)), 1);
}

TEST(Threads, CallbacksRunOneAtATimeAndInEachKeysOrder) {
  constexpr int kKeys = 16;
  constexpr int kSteps = 10;
  const auto zeros_for = [](int key) { return NDArray::Zeros({key % 4 == 0 ? kManyBlocks : 1}); };
  std::atomic<int> running = 0;
  std::vector<int> last_step(kKeys, -1);
  // No round ends before every callback is added, so none runs on the caller's thread.
  std::latch are_added(1);
  Cluster({.variables = Threads(4, 4)}).Run([&](KVStore& kv) {
    kv.SetOptimizer("add");
    for (int key = 0; key < kKeys; ++key) kv.Init(key, zeros_for(key));
    if (kv.rank() == 1) are_added.wait();
    for (int step = 0; step < kSteps; ++step) {
      for (int key = 0; key < kKeys; ++key) {
        const Future done = kv.PushPull(key, zeros_for(key), zeros_for(key));
        if (kv.rank() == 1) continue;
        done.OnComplete([&, key, step](const Error*) {
          EXPECT_EQ(++running, 1);
          EXPECT_EQ(std::exchange(last_step[key], step), step - 1);
          std::this_thread::sleep_for(std::chrono::microseconds(100));
          --running;
        });
      }
    }
    if (kv.rank() == 0) are_added.count_down();
    kv.WaitAll();
  });
  EXPECT_THAT(last_step, testing::Each(kSteps - 1));
}

TEST(Threads, AnUpdatersCheckRunsOnOneAtATime) {
  std::atomic<int> running = 0;
  std::atomic<int> most = 0;
  Registry registry;
  registry.AddUpdater("checked", {.update = [](UpdateArgs&) {},
                                  .check =
                                      [&](const Options&) {
                                        most = std::max(++running, most.load());
                                        std::this_thread::sleep_for(std::chrono::milliseconds(20));
                                        --running;
                                      }});
  Cluster({.workers = 1, .servers = 1, .variables = Threads(4, 4), .registry = registry})
      .Run([](KVStore& kv) { kv.SetOptimizer("checked"); });
  EXPECT_EQ(most, 1);
}

TEST(Threads, AnUpdatersFailureInOneLaneFailsEveryTransfer) {
  Registry registry;
  registry.AddUpdater("picky", {.update = [](UpdateArgs& args) {
                        if (args.weight.size() < 100'000) throw std::runtime_error("too short");
                      }});
  const Cluster job({.variables = Threads(3, 3), .registry = registry});
  EXPECT_THAT(job.Try([](KVStore& kv) {
    kv.SetOptimizer("picky");
    const NDArray zeros = NDArray::Zeros({kManyBlocks});
    kv.Init("w", zeros);
    kv.Push("w", zeros).Wait();
  }),
              testing::Each(testing::HasSubstr("too short")));
}

TEST(Threads, ACheckpointLoadsIntoOtherLanesAndAnotherLayout) {
  const ScratchFolder folder;
  const NDArray value = Noise({kSize}, 1);
  const NDArray rows = Noise({kIds, 4}, 2);
  Cluster({.workers = 1, .variables = Threads(3, 1)}).Run([&](KVStore& kv) {
    kv.Init({"w", "whole"}, {value, value});
    kv.InitTable("t", {.dim = 4});
    kv.PushRows("t", AllIds(kIds), rows);
    kv.Save(folder / "saved");
  });
  Cluster({.workers = 1, .servers = 3, .variables = Threads(4, 2)}).Run([&](KVStore& kv) {
    // One lane alone has heard of it, and the others must not take it for a new key.
    kv.Init("whole", NDArray::Zeros({kSize}), {.unsplit = true});
    kv.Load(folder / "saved");
    kv.Init("w", NDArray::Zeros({kSize}));
    kv.InitTable("t", {.dim = 4});
    EXPECT_TRUE(SameBits(Pulled(kv, "w", {kSize}), value));
    EXPECT_TRUE(SameBits(Pulled(kv, "whole", {kSize}), value));
    EXPECT_TRUE(SameBits(PulledRows(kv, "t", AllIds(kIds), 4), rows));
    kv.Save(folder / "saved");
  });
}

}  // namespace
}  // namespace kvstore
