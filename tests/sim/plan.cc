#include "sim/plan.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"

namespace kvstore::sim {
namespace {

void ChooseJob(Dice& dice, Plan& plan) {
  plan.survivable = dice.OneIn(2);
  plan.store_type = dice.Pick({"dist_sync", "dist_async"});
  plan.server_hosts = dice.Between(1, 4);
  plan.readers = dice.Pick({0, 0, 1, 1, 2});
  plan.gives_ranks = !dice.OneIn(4);

  Config& config = plan.config;
  config.num_workers = dice.Between(1, kMostWorkers);
  config.num_servers = dice.Pick({1, 2, 2, 2, 3, 3, 3, 4});
  config.replicas = dice.OneIn(8) ? 1 : 2;
  config.on_worker_death =
      dice.Pick({WorkerPolicy::kFail, WorkerPolicy::kWait, WorkerPolicy::kShrink});
  plan.mortal_workers = plan.policy() != WorkerPolicy::kFail && !(plan.survivable && dice.OneIn(3));
  config.scheduler = {"10.0.0.1", 9000};
  config.van = "simulated";
  config.shm = false;
  config.heartbeat_timeout = 1s;
  config.timeout = plan.survivable ? 12s : 5s;
  config.queue_bytes = dice.Pick({1, 100, 400, 100'000});
  config.server_memory = 1 << 30;
  config.tuning.block_bytes = dice.Pick({16, 32});
  config.tuning.num_shards = dice.Between(1, 7);
}

void AddKey(Dice& dice, int round, Plan& plan) {
  KeyPlan key{.name = absl::StrFormat("key%d", dice.Between(0, 99) * 10 + plan.keys.size()),
              .dtype = DType::kInt64,
              .size = dice.Between(1, 9),
              .unsplit = dice.OneIn(6),
              .optimizer = "add",
              .first_round = round};
  // Which rounds a dead worker was in differs by block, and only a tally can tell.
  const bool predictable = !(plan.synchronous() && plan.shrinks());
  if (predictable && !plan.keys.empty()) {
    key.dtype = dice.Pick({DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16});
    key.size = dice.Between(1, 20);
    key.optimizer = dice.Pick({"sgd", "sgd", "adam", kUserUpdater});
    if (key.optimizer == "sgd" && !dice.OneIn(3)) key.options.Set("momentum", 0.9);
    if (dice.OneIn(4)) key.options.Set("mean", true);
  }
  if (dice.OneIn(2)) {
    key.skips = ~Turns{0};
    for (int halving = dice.Between(1, 3); halving > 0; --halving) key.skips &= dice.Bits();
  }
  plan.steps.push_back({Step::kInit, round, 0, static_cast<int>(plan.keys.size())});
  plan.keys.push_back(std::move(key));
}

Step::Kind ChooseMeeting(Dice& dice, const Plan& plan, bool saves, bool uneven) {
  const bool saved = plan.Has(Step::kSave) || plan.Has(Step::kPeriodicSave);
  // A worker that is waiting to load does not stand by for a periodic save.
  const bool may_load = saved && !uneven && plan.synchronous() && !plan.mortal_workers;
  if (may_load && !dice.OneIn(3)) return Step::kLoad;
  if (saves && dice.OneIn(2)) return Step::kSave;
  if (!plan.mortal_workers && dice.OneIn(3)) return Step::kJoin;
  return dice.Pick({Step::kBarrier, Step::kAllreduce, Step::kBroadcast});
}

// Stretches of training, most of which end in a meeting.
void WriteProgram(Dice& dice, Plan& plan) {
  const int workers = plan.config.num_workers;
  const bool saves = dice.OneIn(5);
  const Duration longest_compute = dice.Pick<Duration>({5ms, 30ms, 150ms, 400ms});
  double learning_rate = 0.125;
  for (int keys = dice.Between(1, 3); keys > 0; --keys) AddKey(dice, 0, plan);

  const int last_round = dice.Between(6, kMostRounds - 1);
  for (int round = 0; round < last_round;) {
    if (round > 0 && !plan.mortal_workers && plan.keys.size() < 4 && dice.OneIn(3))
      AddKey(dice, round, plan);
    const bool uneven = !plan.mortal_workers && dice.OneIn(3);
    const int busiest = dice.Between(0, workers - 1);
    unsigned idle = 0;
    for (const int end = std::min(round + dice.Between(1, 6), last_round); round < end; ++round) {
      if (uneven) idle |= 1U << dice.Between(0, workers) & ~(1U << busiest);
      if (saves && round > 0 && dice.OneIn(8))
        plan.steps.push_back({Step::kPeriodicSave, round, idle});
      if (plan.synchronous() && dice.OneIn(4)) learning_rate *= 0.75;
      const Duration compute =
          dice.OneIn(2) ? dice.Between(Duration(), longest_compute) : dice.UpTo(1ms);
      plan.steps.push_back({Step::kTrain, round, idle, 0, learning_rate, compute});
    }
    if ((!uneven || round == last_round) && dice.OneIn(4)) continue;
    const Step::Kind meeting = ChooseMeeting(dice, plan, saves, uneven);
    plan.steps.push_back({meeting, round, 0, dice.Between(0, workers - 1)});
    if (meeting == Step::kLoad) ++round;
    plan.steps.push_back({Step::kPullAll, round});
    // Only here is it certain which asynchronous pushes the new rate applies to.
    if (!plan.mortal_workers && dice.OneIn(2)) learning_rate *= 0.75;
  }
}

void ChooseFaults(Dice& dice, Plan& plan) {
  plan.faults = dice.Between(1, 14);
  plan.longest_calm = dice.Pick<Duration>({60ms, 600ms});
  plan.outlasts_faults = dice.OneIn(2);
  plan.weather.latency = dice.Pick<Duration>({100us, 1ms, 5ms});
  plan.weather.lag_one_in = dice.Pick({0, 30, 6});
  plan.weather.cut_one_in = dice.Pick({0, 0, 400, 60});
  plan.weather.tear_one_in = dice.Pick({0, 0, 10});
  plan.weather.duplicate_one_in = dice.Pick({0, 20, 4});
}

}  // namespace

bool Plan::Has(Step::Kind kind) const { return std::ranges::count(steps, kind, &Step::kind) > 0; }

std::string Plan::Describe() const {
  static constexpr std::array kStepNames = {"init", "train",   "pull",      "save-every",
                                            "join", "barrier", "allreduce", "broadcast",
                                            "save", "load"};
  std::string text = absl::StrFormat(
      "%s, %d workers (%s%s), %d servers, %d replicas, %d shards, %d readers, %s faults\n  keys:",
      store_type, config.num_workers, NameOf(policy()), mortal_workers ? ", mortal" : "",
      config.num_servers, *config.replicas, config.tuning.num_shards, readers,
      survivable ? "survivable" : "arbitrary");
  for (const KeyPlan& key : keys) {
    absl::StrAppendFormat(&text, " %s=%s[%d]/%s", key.name, std::string(NameOf(key.dtype)),
                          key.size, key.optimizer);
  }
  text += "\n  steps:";
  for (const Step& step : steps) {
    absl::StrAppendFormat(&text, " %s@%d", kStepNames[step.kind], step.round);
    if (step.idle_ranks != 0) absl::StrAppendFormat(&text, "(idle %#x)", step.idle_ranks);
  }
  return text;
}

Plan MakePlan(Dice& dice, const std::function<void(Plan&)>& adjust) {
  Plan plan{};
  ChooseJob(dice, plan);
  ChooseFaults(dice, plan);
  if (adjust) adjust(plan);
  WriteProgram(dice, plan);
  // Load takes the numbering of pushes back, and relies on the vans to deliver nothing twice.
  if (plan.Has(Step::kLoad)) plan.weather.duplicate_one_in = 0;
  return plan;
}

}  // namespace kvstore::sim
