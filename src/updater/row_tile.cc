#include "updater/row_tile.h"

#include <algorithm>

#include "base/status.h"
#include "ndarray/element.h"
#include "updater/row_copy.h"

namespace kvstore {
namespace {

// The bytes of each array in a tile. A built-in's tile fits in the L1 cache. A user's updater costs
// more to call, and so gets a larger one.
constexpr std::size_t kBuiltInTileBytes = std::size_t{4} << 10;
constexpr std::size_t kUserTileBytes = std::size_t{256} << 10;

}  // namespace

RowTile::RowTile(const Step& step, BufferPool& pool)
    : step_(step),
      pool_(pool),
      row_bytes_(step.width * SizeOf(ComputeDType(step.dtype))),
      capacity_(step.rule.traits().built_in
                    ? std::clamp<std::size_t>(kBuiltInTileBytes / row_bytes_, 1, 128)
                    : std::max<std::size_t>(kUserTileBytes / row_bytes_, 1)) {}

absl::Status RowTile::Apply(const Arrays& arrays) {
  if (rows_.empty()) return absl::OkStatus();
  const std::size_t array_bytes = capacity_ * row_bytes_;
  if (scratch_.data == nullptr) scratch_ = pool_.Take((1 + arrays.size()) * array_bytes);
  const auto gather = [this](std::byte* to, std::size_t bytes, const auto& address_of) {
    for (const Row& row : rows_) {
      CopyRow(to, address_of(row), bytes);
      to += bytes;
    }
  };
  const std::byte* gradients = scratch_.data;
  gather(scratch_.data, row_bytes_, [](const Row& row) { return row.gradient; });
  absl::InlinedVector<std::byte*, 4> packed;
  for (const RowArray array : arrays) {
    packed.push_back(array.bytes == 0 ? nullptr
                                      : scratch_.data + (1 + packed.size()) * array_bytes);
    if (array.bytes == 0) continue;
    gather(packed.back(), array.bytes,
           [&](const Row& row) { return array.first + row.place * array.stride; });
  }

  const BlockUpdate update = {.block = step_.block,
                              .dtype = step_.dtype,
                              .count = std::ssize(rows_) * step_.width,
                              .step = step_.step,
                              .gradients = {&gradients, 1},
                              .gradient_dtype = ComputeDType(step_.dtype),
                              .contributors = step_.contributors,
                              .weight = packed.front(),
                              .state = std::span(packed).subspan(1),
                              .ids = ids_,
                              .has_new_state = step_.has_new_state};
  KV_RETURN_IF_ERROR(step_.rule.Apply(update));

  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const RowArray array = arrays[i];
    const std::byte* from = packed[i];
    if (from == nullptr) continue;
    for (const Row& row : rows_) {
      CopyRow(array.first + row.place * array.stride, from, array.bytes);
      from += array.bytes;
    }
  }
  ids_.clear();
  rows_.clear();
  return absl::OkStatus();
}

}  // namespace kvstore
