#include "values.h"

#include <algorithm>
#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace kvbench {
namespace {

// These keep the weights within the significant bits of their type.
struct Limits {
  // Gradients change sign after this many steps.
  int steps_each_way;
  std::uint32_t gradient_mask;
  std::uint32_t weight_mask;
};

Limits LimitsOf(Precision precision) {
  return precision == Precision::kSingle ? Limits{32, 0x3f, 0xffff} : Limits{1, 0x7, 0xff};
}

// One element's numbers. They do not repeat along a tensor, so a misplaced block shows.
class Element {
 public:
  Element(std::size_t key, std::size_t position, Limits limits)
      : limits_(limits),
        hash_(static_cast<std::uint32_t>(position + key * 1000003) * 2654435761U) {}

  int Gradient(int rank) const { return Base() + rank * Slope(); }

  float Weight(int ranks, int net_steps) const {
    const int sum = ranks * Base() + ranks * (ranks - 1) / 2 * Slope();
    return kLearningRate * static_cast<float>(Initial() - net_steps * sum);
  }

 private:
  int Base() const { return 1 + static_cast<int>(hash_ >> 26 & limits_.gradient_mask); }
  int Slope() const { return 1 + static_cast<int>(hash_ >> 25 & 1); }
  int Initial() const { return static_cast<int>(hash_ >> 9 & limits_.weight_mask); }

  Limits limits_;
  std::uint32_t hash_;
};

}  // namespace

void FillInitialWeights(std::size_t key, std::span<float> weights, Precision precision) {
  const Limits limits = LimitsOf(precision);
  for (std::size_t i = 0; i < weights.size(); ++i)
    weights[i] = Element(key, i, limits).Weight(0, 0);
}

void FillGradient(std::size_t key, int rank, int step, std::span<float> gradient,
                  Precision precision) {
  const Limits limits = LimitsOf(precision);
  const float sign = step / limits.steps_each_way % 2 == 0 ? 1 : -1;
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = sign * static_cast<float>(Element(key, i, limits).Gradient(rank));
  }
}

void CheckWeights(std::size_t key, int ranks, int steps, std::span<const float> weights,
                  Precision precision) {
  const Limits limits = LimitsOf(precision);
  const int phase = steps % (2 * limits.steps_each_way);
  const int net_steps = std::min(phase, 2 * limits.steps_each_way - phase);
  const auto expected = [&](std::size_t i) {
    return Element(key, i, limits).Weight(ranks, net_steps);
  };

  // With no early exit, the loop vectorises.
  std::uint32_t wrong = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) wrong += weights[i] != expected(i) ? 1 : 0;
  if (wrong == 0) return;

  std::size_t first = 0;
  while (weights[first] == expected(first)) ++first;
  std::ostringstream message;
  message.precision(9);
  message << "after step " << steps << ", tensor " << key << " has " << wrong
          << " wrong values: element " << first << " is " << weights[first] << ", not "
          << expected(first) << ". This is a bug; please report it.";
  throw std::runtime_error(message.str());
}

}  // namespace kvbench
