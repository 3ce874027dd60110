#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "kvstore/ndarray.h"
#include "kvstore/options.h"

namespace kvstore {

// One update of one block of a key. The arrays have one shape and type, and are valid during the
// call only. They are flat, unless the updater asked for whole tensors. A key of a half type is
// seen as float32. After PushRows they are matrices instead, with a row for each of `ids`.
struct UpdateArgs {
  std::string_view key;
  // The index of the block's first element within the key.
  std::int64_t offset;
  // Counts this block's updates by this updater, from 1.
  std::int64_t step;
  // The updater's defaults, overridden by what the worker set.
  const Options& hyperparameters;
  // The updater changes the weight in place.
  NDArray weight;
  // The sum, or the mean, of the round's pushes. The updater may use it as scratch space.
  NDArray gradient;
  // The updater changes these in place; they are zeros at first. Keep no state anywhere else.
  std::vector<NDArray> state;
  // How many workers' pushes `gradient` is made of.
  int contributors = 1;
  // After PushRows, distinct int64 ids, which are some of those that the round named. Else empty.
  NDArray ids;
};

// A user-defined optimizer.
struct Updater {
  // If it throws, the job fails with its message. It may be called for several blocks at once.
  std::function<void(UpdateArgs&)> update;
  // Every hyperparameter, with its default. Other names, and other kinds of value, are refused.
  Options defaults;
  // Optional. Throws to refuse hyperparameters, which fails the SetOptimizer call that gave them.
  std::function<void(const Options&)> check;
  // How many arrays UpdateArgs::state holds.
  int num_states = 0;
  // Keeps the updater's keys in one block, with their shapes.
  bool whole_tensor = false;
  // Promises that equal arguments give equal bits on every server. A shard's second copy then runs
  // the updater too, instead of being sent the weight and all state after each update.
  bool deterministic = false;
};

}  // namespace kvstore
