#include "updater/gradient_sum.h"

#include <bit>

#include "device/copy.h"

namespace kvstore {
namespace {

// `a` may be `out`.
template <typename T>
struct AddTwo {
  const T* a;
  const T* b;
  T* out;
  void operator()(std::int64_t i) const { out[i] = a[i] + b[i]; }
};

// `values` may be `out`.
template <typename T>
struct Divide {
  const T* values;
  T divisor;
  T* out;
  void operator()(std::int64_t i) const { out[i] = values[i] / divisor; }
};

}  // namespace

template <typename T>
GradientSum<T>::GradientSum(const BlockUpdate& update, SumOptions options)
    : gradients_(update.gradients),
      dtype_(update.gradient_dtype),
      contributors_(static_cast<T>(update.contributors)),
      divides_(std::is_floating_point_v<T> && options.mean &&
               !std::has_single_bit(static_cast<unsigned>(update.contributors))),
      tile_size_(ComputeDType(update.dtype) != update.dtype || divides_ || gradients_.size() > 2
                     ? std::ssize(partial_)
                     : update.count) {
  if constexpr (std::is_floating_point_v<T>) {
    if (options.mean && !divides_) scale_ /= contributors_;
    if (options.negate) scale_ = -scale_;
  }
}

template <typename T>
PendingSum<T> GradientSum<T>::Tile(std::int64_t begin, std::int64_t size) {
  const auto term = [&](std::size_t rank, Scratch& scratch) -> const T* {
    const std::byte* pushed = gradients_[rank] + begin * SizeOf(dtype_);
    if (ComputeDType(dtype_) == dtype_) return reinterpret_cast<const T*>(pushed);
    Convert(dtype_, pushed, DType::kFloat32, reinterpret_cast<std::byte*>(scratch.data()), size);
    return scratch.data();
  };
  const T* sum = term(0, partial_);
  for (std::size_t rank = 1; rank < gradients_.size(); ++rank) {
    const T* next = term(rank, widened_);
    if (rank + 1 == gradients_.size() && !divides_) return {sum, next, scale_};
    ForEach(size, AddTwo<T>{sum, next, partial_.data()});
    sum = partial_.data();
  }
  if (!divides_) return {sum, nullptr, scale_};
  ForEach(size, Divide<T>{sum, contributors_, partial_.data()});
  return {partial_.data(), nullptr, scale_};
}

template class GradientSum<float>;
template class GradientSum<double>;
template class GradientSum<std::uint32_t>;
template class GradientSum<std::uint64_t>;

void StoreGradient(const BlockUpdate& update, bool mean, DType out_dtype, std::byte* out) {
  if (update.gradients.size() == 1 && out_dtype == update.gradient_dtype &&
      (!mean || update.contributors == 1)) {
    return CopyWithin(update.stream, out, update.gradients[0], update.count * SizeOf(out_dtype));
  }
  VisitDType(out_dtype, [&]<typename Stored>(std::type_identity<Stored>) {
    using T = SumType<Stored>;
    const StoreSum<Stored> sink = {reinterpret_cast<Stored*>(out)};
    if (update.stream.on_gpu()) return LaunchFused<T>(update, {.mean = mean}, sink);
    ForEachTile<T>(update, {.mean = mean},
                   [&](const PendingSum<T>& tile, std::int64_t begin, std::int64_t size) {
                     if constexpr (kIsHalf<Stored>) {
                       // Convert rounds faster than the sink would.
                       alignas(64) GradientSum<float>::Scratch wide;
                       Drain(tile, size, StoreSum<float>{wide.data()}, 0);
                       Convert(DType::kFloat32, reinterpret_cast<const std::byte*>(wide.data()),
                               out_dtype, out + begin * sizeof(Stored), size);
                     } else {
                       Drain(tile, size, sink, begin);
                     }
                   });
  });
}

}  // namespace kvstore
