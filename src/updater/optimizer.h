#pragma once

#include <cstdint>
#include <string>

#include "updater/gradient_sum.h"
#include "updater/option_reader.h"
#include "updater/rule.h"
#include "updater/steps.h"

// Helpers that the built-in optimizers share, to read their options and dispatch on precision. They
// keep no state, and run on the thread that binds or applies the rule.

namespace kvstore {

inline RuleTraits OptimizerTraits(int num_states) {
  return {.has_learning_rate = true, .num_states = num_states};
}

inline SumOptions ReadMeanAndMaximize(OptionReader& options) {
  return {.mean = options.Flag(kMeanOption), .negate = options.Flag("maximize")};
}

// Calls function(T{}), where T is float or double: the type of the weight and the state.
template <typename Function>
void VisitPrecision(const BlockUpdate& update, const Function& function) {
  update.dtype == DType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace kvstore
