#pragma once

#include <cstddef>
#include <span>

namespace kvbench {

// Gradients are small integers and the learning rate is a power of two, so nothing is ever
// rounded, and the weights after any step are known exactly, whatever the order of the sum.
inline constexpr float kLearningRate = 1.0F / 1024;

// How large the numbers get. Those of kHalf fit the 8 significant bits of bfloat16.
enum class Precision { kSingle, kHalf };

// With more ranks, sums are rounded.
constexpr int MaxRanks(Precision precision) { return precision == Precision::kSingle ? 512 : 12; }

void FillInitialWeights(std::size_t key, std::span<float> weights,
                        Precision precision = Precision::kSingle);

// `step` counts from 0.
void FillGradient(std::size_t key, int rank, int step, std::span<float> gradient,
                  Precision precision = Precision::kSingle);

// Throws unless every weight is what `steps` steps of SGD on the sum over `ranks` ranks give.
void CheckWeights(std::size_t key, int ranks, int steps, std::span<const float> weights,
                  Precision precision = Precision::kSingle);

}  // namespace kvbench
