#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "benchmark.h"
#include "ndarray/for_each.h"
#include "values.h"

namespace kvbench {

// What the peers share: tensors in plain memory.
class PlainTrainer : public Trainer {
 public:
  void Load(const Workload& workload) override {
    weights_.clear();
    gradients_.clear();
    for (std::size_t key = 0; key < workload.shapes.size(); ++key) {
      gradients_.emplace_back(SizeOf(workload.shapes[key]));
      FillInitialWeights(key, weights_.emplace_back(SizeOf(workload.shapes[key])));
    }
  }

  std::span<float> Gradient(std::size_t key) final { return gradients_[key]; }
  std::span<const float> Weights(std::size_t key) final { return weights_[key]; }

 protected:
  std::size_t keys() const { return weights_.size(); }
  std::span<float> MutableWeights(std::size_t key) { return weights_[key]; }

  // One step of SGD, once the key's gradient holds the sum over all ranks.
  void Descend(std::size_t key) {
    float* weights = weights_[key].data();
    const float* sum = gradients_[key].data();
    // The loop that our servers use, so that both sides get the same vector instructions.
    kvstore::ForEach(std::ssize(weights_[key]),
                     [=](std::int64_t i) { weights[i] -= kLearningRate * sum[i]; });
  }

 private:
  std::vector<std::vector<float>> weights_;
  std::vector<std::vector<float>> gradients_;
};

}  // namespace kvbench
