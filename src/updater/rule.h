#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "device/stream.h"
#include "kvstore/ndarray.h"

// Rule, the interface of every optimizer and reduction. A server's lanes and the local store apply
// rules to blocks. A rule is immutable, so several threads may apply it at once.
namespace kvstore {

// Where a block lies within its key.
struct BlockInfo {
  std::string_view key;
  const Shape& key_shape;
  std::int64_t offset;
};

// A round's pushes to one block, in rank order. There is at least one.
using Gradients = std::span<const std::byte* const>;

// What a rule works on. The compute type is float32 for the half types, else `dtype` itself.
struct BlockUpdate {
  const BlockInfo& block;
  DType dtype;
  std::int64_t count;
  // The block's number of updates by this rule, counting this one.
  std::int64_t step;
  // Either the pushes, of the key's type, or their sum alone, of the compute type.
  Gradients gradients;
  DType gradient_dtype;
  int contributors;
  // The weight and the state are of the compute type.
  std::byte* weight;
  std::span<std::byte* const> state;
  // All of the arrays are on this stream's device.
  Stream stream;
  // If not empty, the arrays hold one row for each id, and the gradient is already a sum.
  std::span<const std::int64_t> ids;
  // Whether a state array has just been made for this update.
  bool has_new_state = false;
  // If this is set, the rule also writes the new weight here, rounded to the key's half type. Only
  // a built-in rule on the CPU is asked to, as it can do so while the weight is in the cache.
  std::byte* rounded = nullptr;
};

// What others must know of a rule. A worker uses it to refuse a bad call before it is sent.
struct RuleTraits {
  bool whole_tensor = false;
  bool accepts_integers = false;
  bool has_learning_rate = false;
  int num_states = 0;
  bool deterministic = true;
  bool built_in = true;
  // The rule's state has one element for each row, so only tables can keep it.
  bool row_wise = false;
  // The old value is never read. BlockUpdate::weight is then of the key's own type.
  bool replaces_value = false;
  // A state array keeps its slot whatever the options, so one slot may be unused, and null.
  int unused_slot = -1;
  // What a new state array is filled with.
  double initial_state = 0;
};

// An optimizer with its hyperparameters bound, which sums a round's pushes and applies them.
class Rule {
 public:
  Rule(std::string name, RuleTraits traits) : name_(std::move(name)), traits_(traits) {}
  virtual ~Rule() = default;

  const std::string& name() const { return name_; }
  const RuleTraits& traits() const { return traits_; }

  // Fails only if a user's updater does: kAborted, naming the updater and the key.
  virtual absl::Status Apply(const BlockUpdate& update) const = 0;

  bool UsesState(int slot) const { return slot != traits_.unused_slot; }
  double InitialState() const { return traits_.initial_state; }

 private:
  std::string name_;
  RuleTraits traits_;
};

}  // namespace kvstore
