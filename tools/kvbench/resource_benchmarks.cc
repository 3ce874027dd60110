#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "benchmark.h"
#include "measurements.h"
#include "server_memory.h"
#include "store_trainer.h"

namespace kvbench {
namespace {

using kvstore::KVStore;
using kvstore::NDArray;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr double kMebibyte = 1 << 20;
constexpr auto kSamplingPeriod = std::chrono::milliseconds(2);
constexpr int kStepsInAPhase = 3;
constexpr int kGrowthSamples = 10;

struct Role {
  const char* name;
  std::vector<pid_t> processes;
};

std::vector<Role> RolesOf(const KVStore& store) {
  return {{"scheduler", AllProcessesOf("scheduler", 1)},
          {"server", AllProcessesOf("server", store.num_servers())},
          {"worker", AllProcessesOf("worker", store.num_workers())}};
}

// The mean of the processes' peaks while `work` runs, in MiB. A van's segments never shrink.
template <typename Work>
double MeanPeakDuring(const std::vector<pid_t>& processes, const Work& work) {
  std::vector<std::int64_t> peaks(processes.size());
  auto working = std::async(std::launch::async, work);
  for (bool done = false; !done;) {
    done = working.wait_for(kSamplingPeriod) == std::future_status::ready;
    for (std::size_t i = 0; i < peaks.size(); ++i) {
      peaks[i] = std::max(peaks[i], OwnMemory(processes[i]));
    }
  }
  working.get();
  double mebibytes = 0;
  for (std::size_t i = 0; i < peaks.size(); ++i) {
    mebibytes += static_cast<double>(peaks[i] + VanMemory(processes[i])) / kMebibyte;
  }
  return peaks.empty() ? 0 : mebibytes / static_cast<double>(peaks.size());
}

// Every gradient is 1, and the momentum is a half, so the first steps round nothing.
class MomentumModel {
 public:
  MomentumModel(KVStore& store, const Workload& workload) : store_(store) {
    store.SetOptimizer("sgd", {{"lr", 1}, {"momentum", kMomentum}});
    for (const Shape& shape : workload.shapes) {
      gradients_.push_back(NDArray::Full(shape, 1));
      weights_.push_back(NDArray::Zeros(shape));
      store.Init(keys_.emplace_back(std::to_string(keys_.size())), weights_.back());
    }
  }

  // Returns how long it took.
  Milliseconds Step(Milliseconds delay) {
    store_.Barrier();
    std::this_thread::sleep_for(delay);
    const Milliseconds took(
        MillisecondsOf([&] { store_.PushPull(keys_, gradients_, weights_).Wait(); }));
    velocity_ = kMomentum * velocity_ + static_cast<float>(store_.num_workers());
    weight_ -= velocity_;
    for (const NDArray& weights : weights_) {
      if (std::ranges::count(weights.Read<float>(), weight_) == weights.size()) continue;
      throw std::runtime_error("a pulled weight is wrong. This is a bug; please report it.");
    }
    return took;
  }

 private:
  static constexpr float kMomentum = 0.5;

  KVStore& store_;
  std::vector<kvstore::Key> keys_;
  std::vector<NDArray> gradients_;
  std::vector<NDArray> weights_;
  float velocity_ = 0;
  float weight_ = 0;
};

}  // namespace

void MeasurePeakMemory(KVStore& store, const Workload& workload) {
  const bool measures = store.rank() == 0;
  const std::vector<pid_t> servers =
      measures ? AllProcessesOf("server", store.num_servers()) : std::vector<pid_t>();
  std::optional<MomentumModel> model;
  Milliseconds slowest{};
  const double in_step = MeanPeakDuring(servers, [&] {
    model.emplace(store, workload);
    for (int step = 0; step < kStepsInAPhase; ++step) slowest = std::max(slowest, model->Step({}));
  });
  const double one_late = MeanPeakDuring(servers, [&] {
    for (int step = 0; step < kStepsInAPhase; ++step) model->Step(slowest * (measures ? 1.5 : 0));
  });
  if (!measures) return;
  const double model_mebibytes = static_cast<double>(workload.Floats()) * sizeof(float) / kMebibyte;
  Report("peak", {{"model_mib", {model_mebibytes}},
                  {"mean_server_in_step_mib", {in_step}},
                  {"mean_server_one_late_mib", {one_late}}});
}

void MeasureGrowth(KVStore& store, const Workload& workload) {
  const std::vector<Role> roles = RolesOf(store);
  StoreTrainer trainer(store, {});
  trainer.Load(workload);
  const std::int64_t steps = StepCounts::For(workload).timed;
  int step = 0;
  for (int sample = 1; sample <= kGrowthSamples; ++sample) {
    for (; step < steps * sample / kGrowthSamples; ++step) RunStep(workload, step, trainer);
    if (store.rank() == 0) {
      const auto requests = step * std::ssize(workload.shapes) * store.num_workers();
      std::vector<Series> figures = {{"requests", {static_cast<double>(requests)}}};
      for (const Role& role : roles) {
        Series& mebibytes = figures.emplace_back(Series{role.name});
        for (const pid_t process : role.processes) {
          mebibytes.values.push_back(static_cast<double>(OwnMemory(process) + VanMemory(process)) /
                                     kMebibyte);
        }
      }
      Report("mib", figures);
    }
    store.Barrier();
  }
}

void MeasureIdling(KVStore& store, const Workload& workload, double seconds) {
  std::vector<Role> roles = RolesOf(store);
  roles.push_back({"launcher", {getppid()}});
  const auto milliseconds_used = [&] {
    std::vector<double> used;
    for (const Role& role : roles) {
      Milliseconds sum{};
      for (const pid_t process : role.processes) sum += ProcessorTime(process);
      used.push_back(sum.count());
    }
    return used;
  };
  StoreTrainer trainer(store, {});
  trainer.Load(workload);
  RunStep(workload, 0, trainer);
  store.Barrier();

  const std::vector<double> before = milliseconds_used();
  const double rested =
      MillisecondsOf([&] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  const std::vector<double> after = milliseconds_used();

  // Others' work must not begin before rank 0 has read the clocks.
  if (store.rank() != 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  RunStep(workload, 1, trainer);
  store.Barrier();
  if (store.rank() != 0) return;
  std::vector<Series> percentages;
  percentages.reserve(roles.size());
  for (std::size_t i = 0; i < roles.size(); ++i) {
    percentages.push_back({roles[i].name, {100 * (after[i] - before[i]) / rested}});
  }
  Report("idle_percent", percentages);
}

}  // namespace kvbench
