#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "kvstore/ops.h"
#include "ndarray/arithmetic.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/for_each.h"

namespace kvstore {
namespace {

enum class Term { kElement, kSquare };

template <Term kTerm, typename Total, typename T>
struct Accumulate {
  Total* totals;
  const T* in;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    auto term = static_cast<Total>(Widen(in[i]));
    if constexpr (kTerm == Term::kSquare) term *= term;
    totals[i] = arithmetic::Add::Of(totals[i], term);
  }
};

// Element i goes to total i % kTotals. That vectorises, yet does not depend on the vectors' width.
template <Term kTerm>
double SumOf(const NDArray& a) {
  constexpr std::int64_t kTotals = 256;
  std::array<double, kTotals> totals{};
  VisitDType(a.dtype(), [&]<typename T>(std::type_identity<T>) {
    const T* in = a.Read<T>().data();
    for (std::int64_t start = 0; start < a.size(); start += kTotals) {
      ForEach(std::min(kTotals, a.size() - start),
              Accumulate<kTerm, double, T>{totals.data(), in + start});
    }
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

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

}  // namespace

double Sum(const NDArray& a) { return SumOf<Term::kElement>(a); }

double Norm(const NDArray& a) { return std::sqrt(SumOf<Term::kSquare>(a)); }

NDArray Sum(const NDArray& a, int axis) {
  RequireAnAxis("Sum", a);
  const auto rank = static_cast<int>(a.shape().size());
  if (axis < -rank || axis >= rank) {
    Refuse("Sum: ", Describe(a), " has no axis ", axis, ". Give one from ", -rank, " to ", rank - 1,
           ".");
  }
  Shape shape = a.shape();
  const auto summed = shape.begin() + (axis < 0 ? axis + rank : axis);
  const std::int64_t length = *summed;
  const std::int64_t width =
      std::accumulate(summed + 1, shape.end(), std::int64_t{1}, std::multiplies());
  shape.erase(summed);

  const NDArray wide = Widened(a);
  return VisitComputeType(a.dtype(), [&]<typename T>(std::type_identity<T>) {
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    NDArray result = NDArray::Zeros(shape, DTypeOf<Total>());
    Total* totals = result.Write<Total>().data();
    const T* in = wide.Read<T>().data();
    for (std::int64_t start = 0; start < result.size(); start += width) {
      for (std::int64_t j = 0; j < length; ++j, in += width) {
        ForEach(width, Accumulate<Term::kElement, Total, T>{totals + start, in});
      }
    }
    return As(a.dtype(), result);
  });
}

NDArray ArgMax(const NDArray& a) {
  RequireAnAxis("ArgMax", a);
  const std::int64_t width = a.shape().back();
  if (width == 0) {
    Refuse("ArgMax: the last axis of ", Describe(a), " is empty. Give it at least one element.");
  }
  const NDArray in = Widened(a);
  NDArray out = NDArray::Empty(Shape(a.shape().begin(), a.shape().end() - 1), DType::kInt64);
  VisitComputeType(in.dtype(), [&]<typename T>(std::type_identity<T>) {
    ForEach(out.size(), RowArgMax<T>{out.Write<std::int64_t>().data(), in.Read<T>().data(), width});
  });
  return out;
}

NDArray Softmax(const NDArray& a) {
  RequireFloats("Softmax", a);
  RequireAnAxis("Softmax", a);
  const std::int64_t width = a.shape().back();
  const std::int64_t rows = width == 0 ? 0 : a.size() / width;
  const NDArray in = Widened(a);
  NDArray out = NDArray::Empty(in.shape(), in.dtype());
  VisitComputeType(in.dtype(), [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_floating_point_v<T>) {
      ForEach(rows, RowSoftmax<T>{out.Write<T>().data(), in.Read<T>().data(), width});
    }
  });
  return As(a.dtype(), out);
}

}  // namespace kvstore
