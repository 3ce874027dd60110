#pragma once

#include <cstddef>
#include <span>

namespace kvbench {

// Gradients are small integers and the learning rate is a power of two, so nothing is ever
// rounded, and the weights after any step are known exactly, whatever the order of the sum.
inline constexpr float kLearningRate = 1.0F / 1024;
inline constexpr int kMaxRanks = 512;

void FillInitialWeights(std::size_t key, std::span<float> weights);

// `step` counts from 0.
void FillGradient(std::size_t key, int rank, int step, std::span<float> gradient);

// Throws unless every weight is what `steps` steps of SGD on the sum over `ranks` ranks give.
void CheckWeights(std::size_t key, int ranks, int steps, std::span<const float> weights);

}  // namespace kvbench
