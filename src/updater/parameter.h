#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "base/memory.h"
#include "kvstore/buffer.h"
#include "kvstore/dtype.h"
#include "updater/block_image.h"
#include "updater/row_tile.h"
#include "updater/rule.h"

namespace kvstore {

// One block's value, with its optimizer's state and step count. Running out of memory throws.
class Parameter {
 public:
  // Copies `initial`, or starts from zeros if it is null. `pool` outlives the parameter.
  Parameter(DType dtype, std::int64_t count, const std::byte* initial, BufferPool& pool);
  // If `stream` is a GPU's, the image was allocated in it, and gradients are on that GPU too.
  Parameter(DType dtype, std::int64_t count, BlockImage image, BufferPool& pool,
            const Stream& stream = {});

  // Snapshots, with no copy: while an array is held, the next update works on a copy instead.
  const Buffer& value() const { return image().value; }
  const BlockImage& image() const {
    if (value_lags_) RoundValue();
    return image_;
  }
  // The arrays beside the value, the master among them.
  int CountStates() const;
  // How many a block of this type has, once `rule` has updated it.
  static int CountStatesOf(const Rule& rule, DType dtype);
  bool HasOnlyValue() const { return CountStates() == 0; }
  // Of each array but the value.
  std::size_t ComputeBytes() const;
  // Of the arrays that the next Update with `rule` would add.
  std::size_t BytesToGrow(const Rule& rule) const;

  // Applies one round. A rule of another name than the last starts with fresh state, at step 1.
  // Fails if the rule does, or if it does not accept the type.
  absl::Status Update(const Rule& rule, const BlockInfo& block, Gradients gradients);

  // The same for one push, which is the sum of `gradients`.
  absl::Status UpdateWithList(const Rule& rule, const BlockInfo& block, Gradients gradients);

  // Update in two steps, with the same bits, so that another copy can be sent the sum.
  Buffer Sum(const BlockInfo& block, Gradients gradients) const;
  // A backup is rarely read, so it leaves a half type's value to be rounded then.
  enum class Rounding { kNow, kWhenRead };
  absl::Status UpdateWithSum(const Rule& rule, const BlockInfo& block, const std::byte* sum,
                             int contributors, Rounding rounding = Rounding::kNow);

  // These two are for a block on the CPU that holds whole rows of a matrix, `ids` among them.
  absl::Status UpdateRows(const Rule& rule, const BlockInfo& block, const RowGradients& gradients);
  Buffer ReadRows(const BlockInfo& block, std::span<const std::int64_t> ids) const;

  // Repeats another copy's Update, after which that copy had only `value`.
  void TakeResult(const Rule& rule, const std::byte* value);

 private:
  absl::Status CheckAccepts(const Rule& rule, const BlockInfo& block) const;
  void BeginStep(const Rule& rule);
  // `update` need only say what the gradients are.
  absl::Status Apply(const Rule& rule, BlockUpdate update, Rounding rounding = Rounding::kNow);
  void RoundValue() const;
  Buffer Take(std::size_t size) const;
  std::byte* Writable(Buffer& array);
  // Returns whether it made any array.
  bool GrowState(const Rule& rule);
  bool NeedsMaster(const Rule& rule) const;
  void MakeMaster();

  DType dtype_;
  std::int64_t count_;
  BufferPool* pool_;
  Stream stream_;
  mutable BlockImage image_;
  // The master has had updates that the value lacks.
  mutable bool value_lags_ = false;
};

}  // namespace kvstore
