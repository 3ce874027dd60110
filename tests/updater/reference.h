#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kvstore/options.h"

namespace kvstore {

// Values computed without kvstore. Each case starts from `weight` and takes a step per gradient.
struct Reference {
  struct Case {
    std::string optimizer;
    // The options of equal parts of the run.
    std::vector<Options> parts;
    std::vector<double> final_weight;
  };

  const Options& OptionsAt(const Case& run, std::size_t step) const {
    return run.parts[step * run.parts.size() / gradients.size()];
  }

  std::vector<double> weight;
  std::vector<std::vector<double>> gradients;
  std::vector<Case> cases;
};

inline Reference LoadReference() {
  return {
#include "updater/reference_values.inc"
  };
}

}  // namespace kvstore
