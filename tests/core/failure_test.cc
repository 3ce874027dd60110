// Failures of a running job that need no process to die. tests/jobs has those that do.

#include <latch>
#include <stdexcept>
#include <thread>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

// Stays alive, and sends nothing, until the job fails.
void IdleUntilFailure(KVStore& kv) {
  for (int i = 0; i < 3000; ++i) {
    kv.WaitAll();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

TEST(Failure, StalledRoundNamesKeyAndRanks) {
  const auto outcomes =
      Cluster({.workers = 4, .variables = {{"KVSTORE_TIMEOUT", 1.5}}}).Try([](KVStore& kv) {
        const NDArray value = Make({1}, {1});
        kv.Init("fc1.bias", value);
        kv.Push("fc1.bias", value).Wait();
        if (kv.rank() % 2 == 1) return IdleUntilFailure(kv);
        kv.PushPull("fc1.bias", value, value);
        EXPECT_ERROR(value.Item(), kDeadlineExceeded, "no push from workers 1, 3");
      });
  EXPECT_THAT(outcomes, Each(HasSubstr("key 'fc1.bias', round 2: no push from workers 1, 3")));
}

TEST(Failure, EachPushIsProgressForAllWhoWait) {
  const auto outcomes =
      Cluster({.workers = 5, .variables = {{"KVSTORE_TIMEOUT", 2}}}).Try([](KVStore& kv) {
        kv.Init("w", Make({1}, {1}));
        if (kv.rank() == 4) return IdleUntilFailure(kv);
        std::this_thread::sleep_for(kv.rank() * std::chrono::milliseconds(800));
        kv.Push("w", Make({1}, {1})).Wait();
      });
  EXPECT_THAT(outcomes, Each(HasSubstr("no push from worker 4 ")));
}

TEST(Failure, InitWaitsWhileRankZeroMakesOtherKeys) {
  Cluster({.variables = {{"KVSTORE_TIMEOUT", 1.5}}}).Run([](KVStore& kv) {
    for (int key = 0; kv.rank() == 0 && key < 10; ++key) {
      kv.Init(key, Make({1}, {1}));
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    }
    kv.Init("last", Make({1}, {5. + kv.rank()}));
    EXPECT_EQ(Pulled(kv, "last", {1}).Item(), 5);
  });
}

TEST(Failure, StalledBarrierNamesTheAbsent) {
  const auto outcomes = Cluster({.variables = {{"KVSTORE_TIMEOUT", 1.5}}}).Try([](KVStore& kv) {
    kv.rank() == 0 ? kv.Barrier() : IdleUntilFailure(kv);
  });
  EXPECT_THAT(outcomes, Each(AllOf(HasSubstr("Barrier() of worker 0"), HasSubstr("for worker 1"))));
}

TEST(Failure, StalledInitNamesTheKey) {
  const auto outcomes = Cluster({.variables = {{"KVSTORE_TIMEOUT", 1.5}}}).Try([](KVStore& kv) {
    kv.rank() == 1 ? kv.Init("w", Make({1}, {1})) : IdleUntilFailure(kv);
  });
  EXPECT_THAT(outcomes, Each(HasSubstr("key 'w': Init of worker 1 has waited")));
}

TEST(Failure, UpdaterThatThrowsFailsTheJobWithItsMessage) {
  Registry registry;
  registry.AddUpdater("fragile", {.update = [](UpdateArgs&) { throw std::runtime_error("NaN!"); }});
  for (const char* type : {"local", "dist_sync", "dist_async"}) {
    const auto outcomes = Cluster({.type = type, .registry = registry}).Try([](KVStore& kv) {
      kv.SetOptimizer("fragile");
      kv.Init("w", Make({1}, {1}));
      // Nobody waits: Close must tell.
      kv.Push("w", Make({1}, {1}));
    });
    EXPECT_THAT(outcomes, Each(AllOf(HasSubstr("NaN!"), HasSubstr("fragile"), HasSubstr("'w'"))));
  }
}

TEST(Failure, FailedStoreStaysFailedAndTellsCallbacks) {
  Registry registry;
  registry.AddUpdater("fragile", {.update = [](UpdateArgs&) { throw std::runtime_error("NaN!"); }});
  const auto outcomes = Cluster({.workers = 1, .registry = registry}).Try([](KVStore& kv) {
    kv.SetOptimizer("fragile");
    const NDArray value = Make({1}, {1});
    kv.Init("w", value);
    std::promise<std::string> told;
    const Future future = kv.Push("w", value);
    future.OnComplete([&](const Error* error) { told.set_value(error ? error->what() : ""); });
    EXPECT_THAT(told.get_future().get(), HasSubstr("NaN!"));
    EXPECT_ERROR(future.Wait(), kAborted, "NaN!");
    EXPECT_ERROR(kv.Pull("w", value), kAborted, "NaN!");
    EXPECT_ERROR(kv.Barrier(), kAborted, "NaN!");
    EXPECT_ERROR(kv.SetOptimizer("sgd"), kAborted, "NaN!");
  });
  EXPECT_THAT(outcomes, Each(HasSubstr("NaN!")));
}

TEST(Failure, SlowUpdateIsNotTakenForADeath) {
  const auto slow = [](UpdateArgs& args) {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    args.weight += args.gradient;
  };
  Cluster({.workers = 1,
           .variables = {{"KVSTORE_HEARTBEAT_TIMEOUT", 2}},
           .registry = Registry().AddUpdater("slow", {.update = slow})})
      .Run([](KVStore& kv) {
        const NDArray value = Make({1}, {1});
        kv.SetOptimizer("slow");
        kv.Init("w", value);
        kv.PushPull("w", value, value);
        EXPECT_EQ(value.Item(), 2);
      });
}

TEST(Failure, StuckUpdaterIsBlamedAndNotTheWorkerThatWaitsForIt) {
  std::latch worker_gave_up(1);
  const auto stuck = [&](UpdateArgs&) { worker_gave_up.wait(); };
  const Cluster cluster({.servers = 1,
                         .variables = {{"KVSTORE_TIMEOUT", 1.5}},
                         .registry = Registry().AddUpdater("stuck", {.update = stuck})});
  const auto outcomes = cluster.Try([&](KVStore& kv) {
    kv.SetOptimizer("stuck");
    kv.Init("w", Make({1}, {1}));
    if (kv.rank() == 0) return kv.Barrier();
    kv.Push("w", Make({1}, {1})).OnComplete([&](const Error*) { worker_gave_up.count_down(); });
  });
  EXPECT_THAT(outcomes, Each(AllOf(HasSubstr("for server 0"), HasSubstr("about key 'w'"))));
}

TEST(Failure, NothingWritesToAnArrayOnceACallHasThrown) {
  std::latch registered(1), in_callback(1);
  const auto outcomes = Cluster({.servers = 1}).Try([&](KVStore& kv) {
    kv.Init({"a", "b"}, {Make({1}, {7}), Make({1}, {7})});
    if (kv.rank() == 1) {
      registered.wait();
      kv.Push("a", Make({1}, {1}));
      in_callback.wait();
      throw std::runtime_error("bad batch");
    }
    // The store's thread is held up while the verdict comes, with a pull still to be done.
    kv.Push("a", Make({1}, {1})).OnComplete([&](const Error*) {
      in_callback.count_down();
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
    });
    float memory = 0;
    kv.Pull("a", NDArray::Wrap(&memory, {1}, DType::kFloat32));
    registered.count_down();
    in_callback.wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    EXPECT_ERROR(IdleUntilFailure(kv), kAborted, "worker 1");
    memory = -1;
    EXPECT_ERROR(kv.Close(), kAborted, "worker 1");
    EXPECT_EQ(memory, -1);
  });
  EXPECT_EQ(outcomes[1], "bad batch");
}

TEST(Failure, ArrayTornByAFailedPullIsRefusedOnceByTheNextStore) {
  Registry registry;
  registry.AddUpdater("fragile", {.update = [](UpdateArgs&) { throw std::runtime_error("NaN!"); }});
  const NDArray weight = Make({1}, {1});
  Cluster({.workers = 1, .registry = registry}).Try([&](KVStore& kv) {
    kv.SetOptimizer("fragile");
    kv.Init("w", weight);
    kv.PushPull("w", Make({1}, {1}), weight);
  });
  Cluster({.workers = 1}).Run([&](KVStore& kv) {
    EXPECT_ERROR(kv.Init("w", weight), kAborted, "half written");
    kv.Init("w", weight);
    EXPECT_EQ(Pulled(kv, "w", {1}).Item(), 1);
  });
}

TEST(Failure, CloseTellsOfACallbacksTransferThatItRefused) {
  std::latch closing(1);
  const auto outcomes = Cluster().Try([&](KVStore& kv) {
    const NDArray value = Make({1}, {1});
    kv.Init("w", value);
    if (kv.rank() == 1) {
      closing.wait();
      kv.Push("w", value);
      return;
    }
    kv.Push("w", value).OnComplete([&kv, value](const Error*) { kv.Pull("w", value); });
    const std::jthread watcher([&] {
      const auto call = [&] { kv.Skip(std::vector<Key>{}); };
      while (ErrorOf(call, ErrorCode::kFailedPrecondition) == "(no error)")
        std::this_thread::yield();
      closing.count_down();
    });
    kv.Close();
  });
  EXPECT_THAT(outcomes, testing::ElementsAre(HasSubstr("Call WaitAll first"), "", "", "", ""));
}

TEST(Failure, CloseByAScopeGuardDuringAnExceptionIsAFailure) {
  const auto outcomes = Cluster({.workers = 1}).Try([](KVStore& kv) {
    const std::shared_ptr<KVStore> guard(&kv, [](KVStore* store) { store->Close(); });
    throw std::runtime_error("bad batch");
  });
  EXPECT_THAT(outcomes[1], HasSubstr("worker 0 dropped its store because of an exception"));
}

TEST(Failure, ExceptionInAWorkerIsAFailureAndNotALeave) {
  const auto outcomes = Cluster().Try([](KVStore& kv) {
    kv.Init("w", Make({1}, {1}));
    if (kv.rank() == 1) throw std::runtime_error("bad batch");
    kv.Push("w", Make({1}, {1})).Wait();
  });
  const auto names_it = HasSubstr("worker 1 dropped its store because of an exception");
  EXPECT_THAT(outcomes, testing::ElementsAre(names_it, "bad batch", names_it, names_it, names_it));
}

TEST(Failure, CallbackThatWouldWaitForItselfGetsAnError) {
  std::latch registered(1);
  Cluster().Run([&](KVStore& kv) {
    const NDArray value = Make({1}, {1});
    kv.Init("w", value);
    if (kv.rank() == 1) {
      registered.wait();
      kv.Push("w", value);
      return;
    }
    std::promise<void> ran;
    kv.Push("w", value).OnComplete([&](const Error*) {
      EXPECT_ERROR(Pulled(kv, "w", {1}), kFailedPrecondition, "callback cannot wait");
      EXPECT_ERROR(kv.Barrier(), kFailedPrecondition, "callback cannot wait");
      ran.set_value();
    });
    registered.count_down();
    ran.get_future().wait();
  });
}

}  // namespace
}  // namespace kvstore
