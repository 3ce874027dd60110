// Fits a linear model with LAMB running on the servers. They are either this program or kvstored:
//
//   kvlaunch -n 2 -s 2 --same-command lamb_train
//   kvlaunch -n 2 -s 2 --plugin lib/liblamb.so lamb_train

#include <cstdio>
#include <exception>

#include "kvstore/kvstore.h"
#include "lamb.h"

namespace {

using kvstore::NDArray;
using kvstore::RandomUniform;

constexpr int kSamples = 64;  // For each worker.
constexpr int kFeatures = 16;
constexpr int kOutputs = 4;
constexpr int kSteps = 300;
constexpr double kLearningRate = 0.05;
constexpr double kTargetLoss = 1e-3;

// Returns the mean squared error on this worker's samples.
double Train(kvstore::KVStore& kv) {
  const NDArray truth = RandomUniform({kFeatures, kOutputs}, -1, 1, /*seed=*/0);
  const NDArray inputs = RandomUniform({kSamples, kFeatures}, -1, 1, /*seed=*/2 + kv.rank());
  const NDArray targets = MatMul(inputs, truth);

  const NDArray weight = RandomUniform({kFeatures, kOutputs}, -1, 1, /*seed=*/1);
  kv.SetOptimizer("lamb", {{"weight_decay", 0}, {"mean", true}});
  kv.Init("weight", weight);
  for (int step = 0; step < kSteps; ++step) {
    // LAMB's steps do not shrink with the gradient, so the learning rate has to.
    kv.SetLearningRate(kLearningRate * (kSteps - step) / kSteps);
    const NDArray error = MatMul(inputs, weight) - targets;
    kv.PushPull("weight", MatMul(inputs, error, {.transpose_a = true}) / kSamples, weight);
  }
  const NDArray error = MatMul(inputs, weight) - targets;
  return Sum(error * error) / (kSamples * kOutputs);
}

}  // namespace

int main() {
  try {
    kvstore::Registry registry;
    registry.AddUpdater("lamb", MakeLamb());
    if (kvstore::RunServiceRole(registry)) return 0;

    const auto kv = kvstore::KVStore::Create("dist_sync", registry);
    const double loss = Train(*kv);
    kv->Close();
    std::printf("final loss: %.3g\n", loss);
    if (loss < kTargetLoss) return 0;
    std::fprintf(stderr, "lamb_train: the loss has not fallen below %g\n", kTargetLoss);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lamb_train: %s\n", error.what());
  }
  return 1;
}
