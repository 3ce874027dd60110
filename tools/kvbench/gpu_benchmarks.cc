#include <gflags/gflags.h>

#include <cstdio>
#include <stdexcept>
#include <string>

#include "bare_copies.h"
#include "benchmark.h"
#include "measurements.h"

DECLARE_bool(json);

namespace kvbench {
namespace {

using kvstore::KVStore;
using kvstore::NDArray;

// 256 MiB, which is several times any GPU's cache.
constexpr std::int64_t kUpdateFloats = std::int64_t{1} << 26;
// As many at each end are also updated on the CPU, to check the result.
constexpr std::int64_t kCheckedFloats = 4096;
constexpr int kUpdatesInARun = 50;
constexpr int kRuns = 7;

struct FusedUpdate {
  const char* label;
  const char* optimizer;
  kvstore::Options options;
  int states;

  // It reads the gradient, and reads and writes the weight and the state.
  int ArraysMoved() const { return 1 + 2 * (1 + states); }
};

void CheckUpdates(const FusedUpdate& update, int count, const NDArray& initial,
                  const NDArray& gradient, const NDArray& result) {
  const auto reference = KVStore::Create("local");
  reference->SetOptimizer(update.optimizer, update.options);
  for (const std::int64_t begin : {std::int64_t{0}, kUpdateFloats - kCheckedFloats}) {
    const auto part = [&](const NDArray& whole) {
      return whole.Slice(begin, begin + kCheckedFloats).To(kvstore::cpu());
    };
    const NDArray weights = part(initial);
    const NDArray pushed = part(gradient);
    reference->Init(begin, weights);
    for (int i = 0; i < count; ++i) reference->PushPull(begin, pushed, weights);
    if (weights.ToVector<float>() != part(result).ToVector<float>()) {
      throw std::runtime_error(std::string(update.label) +
                               " differs between GPU and CPU. This is a bug; please report it.");
    }
  }
}

void TimeUpdate(const FusedUpdate& update, kvstore::Device gpu, BareCopies& bare) {
  const auto noise = [&](std::uint64_t seed) {
    return kvstore::RandomUniform({kUpdateFloats}, -1, 1, seed, kvstore::DType::kFloat32, gpu);
  };
  const NDArray gradient = noise(1);
  const NDArray weights = noise(2);
  const auto store = KVStore::Create("device");
  store->SetOptimizer(update.optimizer, update.options);
  store->Init("w", weights);
  const auto push = [&] {
    for (int i = 0; i < kUpdatesInARun; ++i) store->Push("w", gradient);
    store->WaitAll();
  };
  const auto speed = [&](int arrays, const auto& run) {
    return 1e-6 * static_cast<double>(gradient.nbytes()) * arrays * kUpdatesInARun /
           MillisecondsOf(run);
  };

  push();
  Series fused{"update_GB/s"};
  Series copy{"copy_GB/s"};
  Series ratio{"ratio"};
  for (int run = 0; run < kRuns; ++run) {
    copy.values.push_back(speed(2, [&] { bare.WithinGpu(kUpdatesInARun); }));
    fused.values.push_back(speed(update.ArraysMoved(), push));
    ratio.values.push_back(fused.values.back() / copy.values.back());
  }
  store->Pull("w", weights);
  CheckUpdates(update, (kRuns + 1) * kUpdatesInARun, noise(2), gradient, weights);
  Report(update.label, {fused, copy, ratio});
}

void TimeSteps(const Workload& workload, KVStore& store, const StepOptions& options) {
  BareCopies bare(options.device, workload.Floats() * sizeof(float));
  StoreTrainer on_gpu(store, options);
  StoreTrainer on_cpu(store, {.list = options.list});
  on_gpu.Load(workload);
  on_cpu.Load(workload);
  Series from_gpu{"from_gpu_ms"};
  Series from_host{"from_host_ms"};
  Series copies{"pinned_copies_ms"};
  Series within{"copy_within_gpu_ms"};
  Series ratio{"over_pinned_copies"};
  const auto [warm_up, timed] = StepCounts::For(workload);
  for (int step = 0; step < warm_up + timed; ++step) {
    const double gpu_step = RunStep(workload, step, on_gpu);
    const double host_step = RunStep(workload, step, on_cpu);
    const double bare_copies = MillisecondsOf([&] { bare.BothWays(workload); });
    const double bare_within = MillisecondsOf([&] { bare.WithinGpu(1); });
    if (step < warm_up) continue;
    from_gpu.values.push_back(gpu_step);
    from_host.values.push_back(host_step);
    copies.values.push_back(bare_copies);
    within.values.push_back(bare_within);
    ratio.values.push_back(gpu_step / bare_copies);
  }
  Report(workload.name, {from_gpu, from_host, copies, within, ratio});
}

}  // namespace

void TimeGpuSteps(const std::vector<Workload>& workloads, KVStore& store,
                  const StepOptions& options) {
  if (options.store_arrays || options.dtype != kvstore::DType::kFloat32) {
    throw std::invalid_argument(
        "--gpu times float32 in GPU memory. Leave out --dtype and --store_arrays.");
  }
  if (store.num_workers() != 1) {
    throw std::invalid_argument(
        "--gpu times one worker. Run it as: kvlaunch -n 1 -s 2 kvbench --gpu 0");
  }
  if (!FLAGS_json)
    std::printf("%s; medians, with the range\n", BareCopies::ModelOf(options.device).c_str());
  for (const Workload& workload : workloads) TimeSteps(workload, store, options);
}

void TimeGpuUpdates(kvstore::Device gpu) {
  BareCopies bare(gpu, kUpdateFloats * sizeof(float));
  for (const FusedUpdate& update : std::vector<FusedUpdate>{
           {"sgd", "sgd", {}, 0},
           {"sgd-momentum", "sgd", {{"momentum", 0.9}}, 1},
           {"adam", "adam", {}, 2},
           {"adagrad", "adagrad", {}, 1},
           {"rmsprop", "rmsprop", {}, 1},
           {"ftrl", "ftrl", {}, 2},
       }) {
    TimeUpdate(update, gpu, bare);
  }
}

}  // namespace kvbench
