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

TEST(Failure, StuckUpdaterIsNamedByTheWorker) {
  std::latch worker_gave_up(1);
  const auto stuck = [&](UpdateArgs&) { worker_gave_up.wait(); };
  const auto outcomes = Cluster({.workers = 1,
                                 .servers = 1,
                                 .variables = {{"KVSTORE_TIMEOUT", 1.5}},
                                 .registry = Registry().AddUpdater("stuck", {.update = stuck})})
                            .Try([&](KVStore& kv) {
                              kv.SetOptimizer("stuck");
                              kv.Init("w", Make({1}, {1}));
                              kv.Push("w", Make({1}, {1})).OnComplete([&](const Error*) {
                                worker_gave_up.count_down();
                              });
                            });
  EXPECT_THAT(outcomes, Each(AllOf(HasSubstr("for server 0"), HasSubstr("about key 'w'"))));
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
