#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "glog/logging.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"
#include "updater/fused.h"
#include "updater/rule.h"

namespace kvstore {

// How a round's pushes become one gradient.
struct SumOptions {
  // These are for floating point only.
  bool mean = false;
  bool negate = false;
};

// The last addition of a sum, left to the loop that consumes it.
template <typename T>
struct PendingSum {
  const T* first;
  // Null if `first` is the whole sum.
  const T* second;
  // A power of two, so that multiplying rounds as dividing would.
  T scale;
};

// Sums a round's pushes in rank order, a tile at a time, so that partial sums stay in the L1 cache.
// One or two pushes of type T need no partial sum, and make a single tile.
template <typename T>
class GradientSum {
 public:
  GradientSum(const BlockUpdate& update, SumOptions options);

  std::int64_t tile_size() const { return tile_size_; }
  // Elements [begin, begin + size), indexed from 0. Valid until the next call.
  PendingSum<T> Tile(std::int64_t begin, std::int64_t size);

 private:
  // Puts the sum of the first `num_terms` pushes in `partial_`.
  void Accumulate(std::size_t num_terms, std::int64_t begin, std::int64_t size);

  Gradients gradients_;
  DType dtype_;
  bool is_half_;
  T contributors_;
  bool divides_;
  T scale_ = 1;
  std::int64_t tile_size_;
  alignas(64) std::array<T, 4096 / sizeof(T)> partial_;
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

// The sink's own arrays are whole allocations, but a gradient may be any view.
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

// Gives `sink` each element of the block's gradient, in one pass over memory.
template <typename T, typename Sink>
void ForEachGradient(const BlockUpdate& update, SumOptions options, const Sink& sink) {
  if (update.stream.on_gpu()) return LaunchFused<T>(update, options, sink);
  GradientSum<T> sum(update, options);
  for (std::int64_t begin = 0; begin < update.count; begin += sum.tile_size()) {
    const std::int64_t size = std::min(sum.tile_size(), update.count - begin);
    if (const PendingSum<T> tile = sum.Tile(begin, size); tile.second != nullptr) {
      ForEach(size, FusedStep<T, Sink, true>{tile, sink, begin});
    } else {
      ForEach(size, FusedStep<T, Sink, false>{tile, sink, begin});
    }
  }
}

// Applies one of steps.h to the block, whose weight and state are of type T.
template <typename T, typename Step>
void RunStep(const BlockUpdate& update, SumOptions options, const Step& step) {
  ApplyStep<T, Step> sink = {step, reinterpret_cast<T*>(update.weight)};
  for (std::size_t slot = 0; slot < update.state.size(); ++slot) {
    sink.state[slot] = reinterpret_cast<T*>(update.state[slot]);
  }
  ForEachGradient<T>(update, options, sink);
}

// Writes the gradient to `out`, which has room for the block in the key's type, or in the compute
// type. One push that needs no conversion is copied bit for bit.
void StoreGradient(const BlockUpdate& update, bool mean, DType out_dtype, std::byte* out);

}  // namespace kvstore
