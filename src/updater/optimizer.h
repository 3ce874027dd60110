#pragma once

#include <cstdint>
#include <string>

#include "ndarray/for_each.h"
#include "updater/gradient_sum.h"
#include "updater/option_reader.h"
#include "updater/rule.h"

// What the built-in optimizers share.

namespace kvstore {

inline RuleTraits OptimizerTraits(int num_states) {
  return {.has_learning_rate = true, .num_states = num_states};
}

inline SumOptions ReadMeanAndMaximize(OptionReader& options) {
  return {.mean = options.Flag(kMeanOption), .negate = options.Flag("maximize")};
}

// Calls function(weight), with a float* or a double*.
template <typename Function>
void VisitWeight(const BlockUpdate& update, const Function& function) {
  if (update.dtype == DType::kFloat64) {
    function(reinterpret_cast<double*>(update.weight));
  } else {
    function(reinterpret_cast<float*>(update.weight));
  }
}

// Null if the rule does not use the slot.
template <typename T>
T* StateOf(const BlockUpdate& update, std::size_t slot) {
  return slot < update.state.size() ? reinterpret_cast<T*>(update.state[slot]) : nullptr;
}

// Without the test, an infinite weight would turn into NaN even with no decay.
template <typename T>
KV_HOST_DEVICE T WithDecay(T gradient, T weight, T weight_decay) {
  return weight_decay != 0 ? gradient + weight_decay * weight : gradient;
}

}  // namespace kvstore
