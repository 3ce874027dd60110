#pragma once

#include <cmath>
#include <cstdint>

#include "ndarray/arithmetic.h"
#include "ndarray/element.h"

// The loop bodies of the array operations, which pass them to ForEach. They run on the calling
// thread, or on a GPU, for which kernels.cu compiles them.
namespace kvstore::kernels {

template <typename T>
struct Assign {
  T* out;
  ComputeType<T> value;

  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Narrow<T>(value); }
};

template <typename Op, typename T>
struct Unary {
  T* out;
  const T* in;

  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Op::Of(in[i]); }
};

template <typename Op, typename T>
struct Binary {
  T* out;
  const T* a;
  const T* b;

  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Op::Of(a[i], b[i]); }
};

// Like Binary, but an operand repeats if it is shorter than the output.
template <typename Op, typename T>
struct RepeatingBinary {
  T* out;
  const T* a;
  std::int64_t a_size;
  const T* b;
  std::int64_t b_size;

  // Avoids the division, which is slow, for whole arrays and for numbers.
  KV_HOST_DEVICE static std::int64_t Wrapped(std::int64_t i, std::int64_t size) {
    if (i < size) return i;
    return size == 1 ? 0 : i % size;
  }
  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    out[i] = Op::Of(a[Wrapped(i, a_size)], b[Wrapped(i, b_size)]);
  }
};

// Returns output number `index`, from 0, of the SplitMix64 generator that starts in `state`.
KV_HOST_DEVICE inline std::uint64_t SplitMix64(std::uint64_t state, std::uint64_t index) {
  std::uint64_t bits = state + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// An element depends on its position alone, so the order of the iterations does not matter.
template <typename T>
struct Uniform {
  T* out;
  double low;
  double width;
  std::uint64_t state;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const double fraction = static_cast<double>(SplitMix64(state, i) >> 11) * 0x1p-53;
    out[i] = static_cast<T>(low + fraction * width);
  }
};

enum class Term { kElement, kSquare };

template <Term kTerm, typename Total, typename T>
KV_HOST_DEVICE Total AddTerm(Total total, T element) {
  auto term = static_cast<Total>(Widen(element));
  if constexpr (kTerm == Term::kSquare) term *= term;
  return arithmetic::Add::Of(total, term);
}

template <Term kTerm, typename Total, typename T>
struct Accumulate {
  Total* totals;
  const T* in;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    totals[i] = AddTerm<kTerm>(totals[i], in[i]);
  }
};

// Folds each run of `span` elements into `stride` totals: element j goes to total j % stride.
template <Term kTerm, typename Total, typename T>
struct Fold {
  Total* totals;
  const T* in;
  std::int64_t span;
  std::int64_t stride;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const T* run = in + i / stride * span;
    Total total = 0;
    for (std::int64_t j = i % stride; j < span; j += stride) total = AddTerm<kTerm>(total, run[j]);
    totals[i] = total;
  }
};

template <typename T>
struct RowArgMax {
  std::int64_t* out;
  const T* in;
  std::int64_t width;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const T* row = in + i * width;
    std::int64_t best = 0;
    for (std::int64_t j = 1; j < width && !std::isnan(row[best]); ++j) {
      if (row[j] > row[best] || std::isnan(row[j])) best = j;
    }
    out[i] = best;
  }
};

template <typename T>
struct RowSoftmax {
  T* out;
  const T* in;
  std::int64_t width;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const T* row = in + i * width;
    T* result = out + i * width;
    // Shifting by the maximum keeps exp from overflowing.
    T largest = row[0];
    for (std::int64_t j = 1; j < width; ++j) largest = arithmetic::Maximum::Of(largest, row[j]);
    double total = 0;
    for (std::int64_t j = 0; j < width; ++j) {
      result[j] = std::exp(row[j] - largest);
      total += result[j];
    }
    for (std::int64_t j = 0; j < width; ++j) result[j] /= static_cast<T>(total);
  }
};

// The kernel of OneHot. `out` must hold zeros.
template <typename T>
struct SetOnes {
  T* out;
  const std::int64_t* indices;
  std::int64_t classes;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    out[i * classes + indices[i]] = Narrow<T>(1);
  }
};

template <typename T>
struct TakeRows {
  T* out;
  const T* in;
  const std::int64_t* indices;
  std::int64_t width;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    out[i] = in[indices[i / width] * width + i % width];
  }
};

}  // namespace kvstore::kernels
