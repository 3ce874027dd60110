#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/memory.h"
#include "kvstore/buffer.h"
#include "kvstore/dtype.h"
#include "updater/rule.h"

namespace kvstore {

// One block's value, with its optimizer's state and step count. Running out of memory throws.
class Parameter {
 public:
  // Copies `initial`, or starts from zeros if it is null. `pool` outlives the parameter.
  Parameter(DType dtype, std::int64_t count, const std::byte* initial, BufferPool& pool);

  // A snapshot, with no copy: while it is held, the next update works on a copy instead.
  const Buffer& value() const { return value_; }

  // Applies one round. A rule of another name than the last starts with fresh state, at step 1.
  // Fails if the rule does, or if it does not accept the type.
  absl::Status Update(const Rule& rule, const BlockInfo& block, Gradients gradients);

 private:
  // Returns whether it made any array.
  bool GrowState(const Rule& rule);
  void MakeMaster();
  std::size_t ComputeBytes() const;

  DType dtype_;
  std::int64_t count_;
  BufferPool* pool_;
  Buffer value_;
  // For the half types, the value in float32, so that small updates add up.
  Buffer master_;
  // By slot, as Rule::Apply takes them.
  std::vector<std::byte*> state_;
  std::vector<Buffer> state_memory_;
  std::string rule_name_;
  std::int64_t step_ = 0;
};

}  // namespace kvstore
