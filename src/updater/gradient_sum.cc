#include "updater/gradient_sum.h"

#include <bit>

#include "device/copy.h"

namespace kvstore {
namespace {

template <typename T, typename Stored>
KV_HOST_DEVICE T Load(Stored element) {
  if constexpr (std::is_same_v<T, Stored>) {
    return element;
  } else {
    return Widen(element);
  }
}

template <typename T, typename Stored>
struct LoadOne {
  const Stored* a;
  T* out;
  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Load<T>(a[i]); }
};

// `a` may be `out`.
template <typename T, typename A, typename B>
struct AddTwo {
  const A* a;
  const B* b;
  T* out;
  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Load<T>(a[i]) + Load<T>(b[i]); }
};

template <typename T>
struct Divide {
  T* values;
  T divisor;
  KV_HOST_DEVICE void operator()(std::int64_t i) const { values[i] /= divisor; }
};

template <typename Stored>
const Stored* At(const std::byte* gradient, std::int64_t begin) {
  return reinterpret_cast<const Stored*>(gradient) + begin;
}

template <typename Stored, typename T>
void SumInto(T* out, Gradients terms, std::int64_t begin, std::int64_t size) {
  const Stored* first = At<Stored>(terms[0], begin);
  if (terms.size() == 1) return ForEach(size, LoadOne<T, Stored>{first, out});
  ForEach(size, AddTwo<T, Stored, Stored>{first, At<Stored>(terms[1], begin), out});
  for (const std::byte* term : terms.subspan(2)) {
    ForEach(size, AddTwo<T, T, Stored>{out, At<Stored>(term, begin), out});
  }
}

}  // namespace

template <typename T>
GradientSum<T>::GradientSum(const BlockUpdate& update, SumOptions options)
    : gradients_(update.gradients),
      dtype_(update.gradient_dtype),
      is_half_(ComputeDType(dtype_) != dtype_),
      contributors_(static_cast<T>(update.contributors)),
      divides_(std::is_floating_point_v<T> && options.mean &&
               !std::has_single_bit(static_cast<unsigned>(update.contributors))),
      tile_size_(is_half_ || divides_ || gradients_.size() > 2 ? std::ssize(partial_)
                                                               : update.count) {
  if constexpr (std::is_floating_point_v<T>) {
    if (options.mean && !divides_) scale_ /= contributors_;
    if (options.negate) scale_ = -scale_;
  }
}

template <typename T>
PendingSum<T> GradientSum<T>::Tile(std::int64_t begin, std::int64_t size) {
  const std::size_t num_terms = gradients_.size();
  if (is_half_ || divides_) {
    Accumulate(num_terms, begin, size);
    if constexpr (std::is_floating_point_v<T>) {
      if (divides_) ForEach(size, Divide<T>{partial_.data(), contributors_});
    }
    return {partial_.data(), nullptr, scale_};
  }
  const T* last = At<T>(gradients_.back(), begin);
  if (num_terms == 1) return {last, nullptr, scale_};
  if (num_terms == 2) return {At<T>(gradients_.front(), begin), last, scale_};
  Accumulate(num_terms - 1, begin, size);
  return {partial_.data(), last, scale_};
}

template <typename T>
void GradientSum<T>::Accumulate(std::size_t num_terms, std::int64_t begin, std::int64_t size) {
  const Gradients terms = gradients_.first(num_terms);
  if constexpr (std::is_same_v<T, float>) {
    if (dtype_ == DType::kFloat16) return SumInto<Float16>(partial_.data(), terms, begin, size);
    if (dtype_ == DType::kBFloat16) return SumInto<BFloat16>(partial_.data(), terms, begin, size);
  }
  SumInto<T>(partial_.data(), terms, begin, size);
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
    ForEachGradient<SumType<Stored>>(update, {.mean = mean},
                                     StoreSum<Stored>{reinterpret_cast<Stored*>(out)});
  });
}

}  // namespace kvstore
