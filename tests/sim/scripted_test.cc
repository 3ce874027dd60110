// Failures that seeds have found. They are scripts, because a seed stands for another run as soon
// as the protocol changes.

#include <cstdint>
#include <functional>

#include "gtest/gtest.h"
#include "sim/simulate.h"

namespace kvstore::sim {
namespace {

// Two workers and two servers, in calm weather. The seeds vary the program and the timing.
void Play(const std::function<void(Plan&)>& adjust,
          const std::function<void(const Stage&)>& script) {
  const auto make_job = [&](Plan& plan) {
    plan.store_type = "dist_sync";
    plan.config.num_workers = plan.config.num_servers = 2;
    plan.config.replicas = 2;
    plan.config.on_worker_death = WorkerPolicy::kFail;
    plan.config.timeout = 5s;
    plan.mortal_workers = false;
    plan.readers = 0;
    plan.weather = {};
    adjust(plan);
  };
  for (std::uint64_t seed = 0; seed < 12; ++seed)
    EXPECT_EQ(Simulate(seed, {.adjust = make_job, .script = script}).violation, "") << seed;
}

void WithoutRestarts(Plan& plan) { plan.survivable = plan.restarts = false; }

void CrashOne(const Stage& stage, Role role) {
  if (const auto alive = stage.launcher.Alive(role); !alive.empty()) alive.front()->Crash();
}

void Once(const Stage& stage, const std::function<bool()>& condition,
          const std::function<void()>& act) {
  if (condition()) return act();
  stage.world.After(200us, [&stage, condition, act] { Once(stage, condition, act); });
}

TEST(Scripted, CreateFailsIfALinkBreaksForGoodWhileAnotherIsBeingMade) {
  Play(WithoutRestarts, [](const Stage& stage) {
    stage.observer.AfterNextMap([&stage] {
      stage.network.Block(*stage.launcher.Alive(Role::kWorker).front(),
                          stage.launcher.Alive(Role::kServer).back(), 200ms);
      stage.world.After(50ms, [&stage] {
        CrashOne(stage, Role::kScheduler);
        CrashOne(stage, Role::kServer);
      });
    });
  });
}

TEST(Scripted, TheWaitForAWorkersReplacementEndsWithoutAScheduler) {
  const auto waits = [](Plan& plan) {
    WithoutRestarts(plan);
    plan.config.on_worker_death = WorkerPolicy::kWait;
    plan.mortal_workers = true;
  };
  Play(waits, [](const Stage& stage) {
    const auto crash_both = [&stage] {
      CrashOne(stage, Role::kWorker);
      stage.world.After(300ms, [&stage] { CrashOne(stage, Role::kScheduler); });
    };
    Once(stage, [&stage] { return stage.model.set_up == stage.model.all_ranks(); }, crash_both);
  });
}

TEST(Scripted, AFinishedJobEndsWellWhileItsSchedulerWaitsForADeadServer) {
  Play([](Plan& plan) { plan.survivable = true; },
       [](const Stage& stage) {
         const auto crash_both = [&stage] {
           CrashOne(stage, Role::kScheduler);
           stage.world.After(20ms, [&stage] { CrashOne(stage, Role::kServer); });
         };
         Once(
             stage, [&stage] { return stage.model.finished == stage.model.all_ranks(); },
             crash_both);
       });
}

// Its peer is refused at once, and reports it before its heartbeats have run out.
TEST(Scripted, ALiveServerIsNotDroppedForFailingToReachADeadOne) {
  Play([](Plan& plan) { plan.survivable = true; },
       [](const Stage& stage) {
         const auto lose_power = [&stage] {
           stage.network.Block(*stage.launcher.Alive(Role::kServer).front(),
                               stage.launcher.Alive(Role::kScheduler).front(), 3s);
           CrashOne(stage, Role::kServer);
         };
         Once(stage, [&stage] { return stage.observer.HasTwoCopies(); }, lose_power);
       });
}

}  // namespace
}  // namespace kvstore::sim
