#include "updater/run_updater.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kvstore/error.h"
#include "ndarray/access.h"

namespace kvstore {
namespace {

// Returns the weight, and then the state's arrays.
std::vector<NDArray> Outputs(const UpdateArgs& args) {
  std::vector<NDArray> outputs;
  outputs.reserve(1 + args.state.size());
  outputs.push_back(args.weight);
  outputs.insert(outputs.end(), args.state.begin(), args.state.end());
  return outputs;
}

bool SameElements(const NDArray& a, const NDArray& b) {
  return a.size() == b.size() && a.dtype() == b.dtype() &&
         ArrayAccess::Bytes(a).data == ArrayAccess::Bytes(b).data;
}

void CheckFits(const NDArray& result, const NDArray& home, std::size_t index) {
  if (result.shape() == home.shape() && result.dtype() == home.dtype()) return;
  throw Error(ErrorCode::kAborted,
              absl::StrCat("it replaced args.",
                           index == 0 ? "weight" : absl::StrCat("state[", index - 1, "]"), ", a ",
                           Describe(home.dtype(), home.shape()), ", with a ",
                           Describe(result.dtype(), result.shape()), ". Keep its shape and type."));
}

}  // namespace

void RunUpdater(const Updater& updater, UpdateArgs& args) {
  std::vector<NDArray> homes = Outputs(args);
  updater.update(args);
  std::vector<NDArray> results = Outputs(args);
  if (results.size() != homes.size()) {
    throw Error(ErrorCode::kAborted,
                absl::StrCat("it resized args.state from ", homes.size() - 1, " to ",
                             results.size() - 1, ". Declare every array in num_states."));
  }

  for (std::size_t i = 0; i < homes.size(); ++i) {
    if (SameElements(results[i], homes[i])) continue;
    CheckFits(results[i], homes[i], i);
    // After `state[0] = weight` or a swap, a result lies where another is about to be written.
    const auto holds_result = [&](const NDArray& home) { return SameElements(results[i], home); };
    if (std::ranges::any_of(homes, holds_result)) results[i] = results[i].Copy();
  }
  for (std::size_t i = 0; i < homes.size(); ++i) {
    if (!SameElements(results[i], homes[i])) homes[i].CopyFrom(results[i]);
  }
}

}  // namespace kvstore
