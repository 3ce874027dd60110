#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "glog/logging.h"
#include "ndarray/convert.h"
#include "ndarray/for_each.h"
#include "updater/fused.h"
#include "updater/rule.h"

// Sums a round's pushes and feeds the sum to an optimizer's step. The rules call it, on the thread
// that updates the block: a server's lane, or one of the local store's threads.
namespace kvstore {

// How a round's pushes become one gradient.
struct SumOptions {
  // Both apply only to floating point.
  bool mean = false;
  bool negate = false;
};

// The last addition of a sum, left to the loop that consumes it.
template <typename T>
struct PendingSum {
  const T* first;
  // Null if `first` is the whole sum.
  const T* second;
  // The scale is a power of two, so that multiplying rounds as dividing would.
  T scale;
};

// Sums a round's pushes in rank order, a tile at a time, so that partial sums stay in the L1 cache.
// A key of a half type always has such tiles. For any other, one or two pushes make a single tile.
template <typename T>
class GradientSum {
 public:
  using Scratch = std::array<T, 4096 / sizeof(T)>;

  GradientSum(const BlockUpdate& update, SumOptions options);

  std::int64_t tile_size() const { return tile_size_; }
  // Sums elements [begin, begin + size). The result, indexed from 0, lasts until the next call.
  PendingSum<T> Tile(std::int64_t begin, std::int64_t size);

 private:
  Gradients gradients_;
  DType dtype_;
  T contributors_;
  bool divides_;
  T scale_ = 1;
  std::int64_t tile_size_;
  alignas(64) Scratch partial_;
  // The current push of a half type, widened to float32.
  alignas(64) Scratch widened_;
};

extern template class GradientSum<float>;
extern template class GradientSum<double>;
extern template class GradientSum<std::uint32_t>;
extern template class GradientSum<std::uint64_t>;

template <typename T, typename Sink, bool kHasSecond>
struct FusedStep {
  PendingSum<T> sum;
  Sink sink;
  std::int64_t begin;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    T gradient = sum.first[i];
    if constexpr (kHasSecond) gradient += sum.second[i];
    if constexpr (std::is_floating_point_v<T>) gradient *= sum.scale;
    sink(begin + i, gradient);
  }
};

// Launches the sum and the sink as one GPU kernel. The sink's arrays are whole allocations, and so
// aligned, but a gradient may be any view.
template <typename T, typename Sink>
void LaunchFused(const BlockUpdate& update, SumOptions options, const Sink& sink) {
  CHECK_LE(std::ssize(update.gradients), Terms<T>::kMost);
  Terms<T> terms = {.count = static_cast<int>(update.gradients.size()),
                    .dtype = update.gradient_dtype,
                    .divisor = static_cast<T>(options.mean ? update.contributors : 1),
                    .sign = static_cast<T>(options.negate ? -1 : 1)};
  std::ranges::copy(update.gradients, terms.gradients);
  const bool aligned = std::ranges::all_of(update.gradients, [](const std::byte* gradient) {
    return reinterpret_cast<std::uintptr_t>(gradient) % kPackBytes == 0;
  });
  const std::int64_t packs = aligned ? update.count / kPackSize<T> : 0;
  update.stream.Launch(update.count - packs * (kPackSize<T> - 1),
                       FusedKernel<T, Sink>{terms, sink, packs});
}

// Calls visit(tile, begin, size) for each tile of the gradient of a block on the CPU.
template <typename T, typename Visit>
void ForEachTile(const BlockUpdate& update, SumOptions options, const Visit& visit) {
  GradientSum<T> sum(update, options);
  for (std::int64_t begin = 0; begin < update.count; begin += sum.tile_size()) {
    const std::int64_t size = std::min(sum.tile_size(), update.count - begin);
    visit(sum.Tile(begin, size), begin, size);
  }
}

// Finishes a tile's sum, and gives its elements to `sink`, numbered from `begin`.
template <typename T, typename Sink>
void Drain(const PendingSum<T>& tile, std::int64_t size, const Sink& sink, std::int64_t begin) {
  if (tile.second != nullptr) return ForEach(size, FusedStep<T, Sink, true>{tile, sink, begin});
  ForEach(size, FusedStep<T, Sink, false>{tile, sink, begin});
}

// Applies a step from steps.h to the block, whose weight and state are of type T, in one pass.
template <typename T, typename Step>
void RunStep(const BlockUpdate& update, SumOptions options, const Step& step) {
  ApplyStep<T, Step> sink = {step, reinterpret_cast<T*>(update.weight)};
  for (std::size_t slot = 0; slot < update.state.size(); ++slot) {
    sink.state[slot] = reinterpret_cast<T*>(update.state[slot]);
  }
  if (update.stream.on_gpu()) return LaunchFused<T>(update, options, sink);
  ForEachTile<T>(update, options,
                 [&](const PendingSum<T>& tile, std::int64_t begin, std::int64_t size) {
                   Drain(tile, size, sink, begin);
                   if (update.rounded == nullptr) return;
                   Convert(DType::kFloat32, update.weight + begin * sizeof(T), update.dtype,
                           update.rounded + begin * SizeOf(update.dtype), size);
                 });
}

// Writes the gradient to `out`, which has room for the block in the key's type, or in the compute
// type. One push that needs no conversion is copied bit for bit.
void StoreGradient(const BlockUpdate& update, bool mean, DType out_dtype, std::byte* out);

}  // namespace kvstore
