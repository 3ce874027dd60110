#include "table/first_value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "ndarray/for_each.h"
#include "ndarray/kernels.h"

namespace kvstore {
namespace {

// Returns a row's random number `index`, in [-1, 1).
double Draw(std::uint64_t row_state, std::int64_t index) {
  return static_cast<double>(kernels::SplitMix64(row_state, index) >> 11) * 0x1p-52 - 1;
}

constexpr int kFractionBits = 52;

// Returns `power`, which is a power of two, with the low 52 of `bits` as its fraction.
double WithFraction(double power, std::uint64_t bits) {
  constexpr std::uint64_t kFraction = (std::uint64_t{1} << kFractionBits) - 1;
  return std::bit_cast<double>(std::bit_cast<std::uint64_t>(power) | (bits & kFraction));
}

// std::log's last bit depends on the C library and on the CPU. This is good to 1e-13, for a
// positive normal `x`.
double Logarithm(double x) {
  // This takes `x` apart as std::frexp does, but in a way that can be vectorised.
  const auto bits = std::bit_cast<std::uint64_t>(x);
  const double exponent = WithFraction(0x1p52, bits >> kFractionBits) - (0x1p52 + 1022);
  const double mantissa = WithFraction(0.5, bits) * std::numbers::sqrt2;
  const double ratio = (mantissa - 1) / (mantissa + 1);
  double series = 1.0 / 15;
#pragma GCC unroll 7
  for (int odd = 13; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
  return 2 * ratio * series + (exponent - 0.5) * std::numbers::ln2;
}

// A few iterations do not repay the start of a vector loop.
template <typename F>
void Loop(std::int64_t n, const F& f) {
  if (n >= 16) return ForEach(n, f);
  for (std::int64_t i = 0; i < n; ++i) f(i);
}

template <typename T>
void Store(std::byte* row, std::int64_t i, double value) {
  const auto rounded = static_cast<T>(value);
  std::memcpy(row + i * sizeof(T), &rounded, sizeof(T));
}

template <typename T>
void DrawUniform(const TableOptions& table, std::uint64_t row_state, std::byte* row) {
  Loop(table.dim,
       [=, scale = table.scale](std::int64_t i) { Store<T>(row, i, scale * Draw(row_state, i)); });
}

// This is Marsaglia's polar method. It first collects pairs of draws that lie inside the unit
// circle, so that the costly loop over them has no branch.
template <typename T>
void DrawNormal(const TableOptions& table, std::uint64_t row_state, std::byte* row) {
  constexpr std::int64_t kMostPairs = 64;
  alignas(64) std::array<double, kMostPairs> xs;
  alignas(64) std::array<double, kMostPairs> ys;
  const auto factor = [](double x, double y) {
    const double square = x * x + y * y;
    return std::sqrt(std::abs(2 * Logarithm(square) / square));
  };
  std::int64_t drawn = 0;
  for (std::int64_t left = table.dim; left > 0; left -= 2 * kMostPairs) {
    const std::int64_t size = std::min(left, 2 * kMostPairs);
    for (std::int64_t kept = 0; 2 * kept < size;) {
      const double x = xs[kept] = Draw(row_state, drawn++);
      const double y = ys[kept] = Draw(row_state, drawn++);
      const double square = x * x + y * y;
      kept += static_cast<int>(square < 1) & static_cast<int>(square > 0);
    }
    Loop(size / 2, [=, scale = table.scale, x = xs.data(), y = ys.data()](std::int64_t i) {
      const double both = factor(x[i], y[i]);
      Store<T>(row, 2 * i, scale * (x[i] * both));
      Store<T>(row, 2 * i + 1, scale * (y[i] * both));
    });
    if (size % 2 != 0) {
      const double x = xs[size / 2];
      Store<T>(row, size - 1, table.scale * (x * factor(x, ys[size / 2])));
    }
    row += size * sizeof(T);
  }
}

template <typename T>
void DrawRow(const TableOptions& table, std::int64_t id, std::byte* row) {
  const std::uint64_t row_state = kernels::SplitMix64(kernels::SplitMix64(table.seed, 0), id);
  table.init == RowInit::kNormal ? DrawNormal<T>(table, row_state, row)
                                 : DrawUniform<T>(table, row_state, row);
}

}  // namespace

void WriteFirstValue(const TableOptions& table, std::int64_t id, std::byte* row) {
  if (table.init == RowInit::kZeros) {
    std::memset(row, 0, table.dim * SizeOf(table.dtype));
  } else {
    table.dtype == DType::kFloat64 ? DrawRow<double>(table, id, row)
                                   : DrawRow<float>(table, id, row);
  }
}

}  // namespace kvstore
