#include "values.h"

#include <algorithm>
#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace kvbench {
namespace {

// Gradients change sign after this many steps, so that weights keep within float32's 24 bits.
constexpr int kStepsEachWay = 32;

// One element's numbers. They do not repeat along a tensor, so a misplaced block shows.
class Element {
 public:
  Element(std::size_t key, std::size_t position)
      : hash_(static_cast<std::uint32_t>(position + key * 1000003) * 2654435761U) {}

  int Gradient(int rank) const { return Base() + rank * Slope(); }

  float Weight(int ranks, int net_steps) const {
    const int sum = ranks * Base() + ranks * (ranks - 1) / 2 * Slope();
    return kLearningRate * static_cast<float>(Initial() - net_steps * sum);
  }

 private:
  int Base() const { return 1 + static_cast<int>(hash_ >> 26); }
  int Slope() const { return 1 + static_cast<int>(hash_ >> 25 & 1); }
  int Initial() const { return static_cast<int>(hash_ >> 9 & 0xffff); }

  std::uint32_t hash_;
};

}  // namespace

void FillInitialWeights(std::size_t key, std::span<float> weights) {
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = Element(key, i).Weight(0, 0);
}

void FillGradient(std::size_t key, int rank, int step, std::span<float> gradient) {
  const float sign = step / kStepsEachWay % 2 == 0 ? 1 : -1;
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = sign * static_cast<float>(Element(key, i).Gradient(rank));
  }
}

void CheckWeights(std::size_t key, int ranks, int steps, std::span<const float> weights) {
  const int phase = steps % (2 * kStepsEachWay);
  const int net_steps = std::min(phase, 2 * kStepsEachWay - phase);
  const auto expected = [&](std::size_t i) { return Element(key, i).Weight(ranks, net_steps); };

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
