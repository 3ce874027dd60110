// A worker that times steps with and without computation and priorities. See link.py.

#include <gflags/gflags.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "exit_status.h"
#include "kvstore/kvstore.h"
#include "workloads.h"

DEFINE_string(model, "resnet50", "The workload whose tensors are the layers");
DEFINE_int32(timed_steps, 3, "How many steps of each kind to time");
DEFINE_double(gbits, 1, "A step computes for as long as all workers' gradients take at this rate");

namespace kvbench {
namespace {

using kvstore::NDArray;
using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

// Its computation is sleep, as a host sees a GPU's: the same for each layer, and twice as long
// backward as forward.
class Model {
 public:
  Model(kvstore::KVStore& store, const Workload& workload) : store_(store) {
    store_.SetOptimizer("add");
    std::vector<kvstore::Key> keys;
    for (const Shape& shape : workload.shapes) {
      keys.emplace_back(keys.size());
      weights_.push_back(NDArray::Zeros(shape));
      gradients_.push_back(NDArray::Full(shape, 1));
    }
    store_.Init(keys, weights_);
  }

  // Each step runs from the end of one forward pass to the end of the next. The first is left out.
  std::vector<Milliseconds> TimeSteps(Milliseconds compute, bool prioritised) {
    const Milliseconds forward = compute / 3 / weights_.size();
    std::vector<Milliseconds> times;
    store_.Barrier();
    for (int step = 0; step <= FLAGS_timed_steps; ++step) {
      const Clock::time_point start = Clock::now();
      for (int layer = static_cast<int>(weights_.size()) - 1; layer >= 0; --layer) {
        std::this_thread::sleep_for(2 * forward);
        store_.PushPull(layer, gradients_[layer], weights_[layer], prioritised ? -layer : 0);
      }
      for (const NDArray& weights : weights_) {
        weights.Read<float>();  // Waits for the pull.
        std::this_thread::sleep_for(forward);
      }
      if (step > 0) times.emplace_back(Clock::now() - start);
      ++steps_;
    }
    CheckWeights();
    return times;
  }

 private:
  void CheckWeights() const {
    const auto expected = static_cast<float>(steps_ * store_.num_workers());
    for (const NDArray& weights : weights_) {
      if (!std::ranges::all_of(weights.Read<float>(), [&](float x) { return x == expected; })) {
        throw std::runtime_error("a weight is wrong");
      }
    }
  }

  kvstore::KVStore& store_;
  std::vector<NDArray> weights_;
  std::vector<NDArray> gradients_;
  int steps_ = 0;
};

Workload ChosenWorkload() {
  for (const Workload& workload : AllWorkloads()) {
    if (workload.name == FLAGS_model) return workload;
  }
  throw std::invalid_argument("unknown model '" + FLAGS_model + "'. Name a workload of kvbench.");
}

void PrintField(const char* name, const std::vector<Milliseconds>& times) {
  std::cout << ", \"" << name << "\": [";
  for (const Milliseconds& time : times) {
    std::cout << time.count() << (&time == &times.back() ? "" : ", ");
  }
  std::cout << "]";
}

void RunWorker() {
  const Workload workload = ChosenWorkload();
  const auto store = kvstore::KVStore::Create("dist_sync");
  Model model(*store, workload);
  const std::int64_t bytes = workload.Floats() * std::int64_t{sizeof(float)} * store->num_workers();
  const Milliseconds compute(8 * static_cast<double>(bytes) / (FLAGS_gbits * 1e6));
  std::cout << R"({"bytes": )" << bytes << R"(, "compute_ms": )" << compute.count();
  PrintField("bare_ms", model.TimeSteps({}, /*prioritised=*/false));
  PrintField("in_order_ms", model.TimeSteps(compute, /*prioritised=*/false));
  PrintField("prioritised_ms", model.TimeSteps(compute, /*prioritised=*/true));
  std::cout << "}\n";
  store->Close();
}

}  // namespace
}  // namespace kvbench

int main(int argc, char** argv) {
  gflags::SetUsageMessage("a worker of link.py, which prints its steps' times as JSON");
  gflags::ParseCommandLineFlags(&argc, &argv, /*remove_flags=*/true);
  return kvbench::ExitStatusOf("kvbench_overlap", kvbench::RunWorker);
}
