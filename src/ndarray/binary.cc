#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kvstore/ops.h"
#include "ndarray/arithmetic.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/kernels.h"
#include "ndarray/work.h"

namespace kvstore {
namespace {

using arithmetic::Add;
using arithmetic::Divide;
using arithmetic::Multiply;
using arithmetic::Subtract;

constexpr std::size_t kTileSize = 1024;

// One operand may be shorter than `out`, and then repeats. A very short one is first repeated into
// a tile, so that numbers, biases and whole arrays all share one kernel, on long runs.
template <typename Op, typename T>
void RunOnCpu(std::span<T> out, std::span<const T> a, std::span<const T> b) {
  const bool a_repeats = a.size() < out.size();
  const bool b_repeats = b.size() < out.size();
  std::span<const T>& shorter = a_repeats ? a : b;
  std::array<T, kTileSize> tile;
  if ((a_repeats || b_repeats) && shorter.size() <= kTileSize / 16) {
    const std::size_t length = std::min(out.size(), kTileSize / shorter.size() * shorter.size());
    std::ranges::copy(shorter, tile.begin());
    for (std::size_t filled = shorter.size(); filled < length; filled *= 2) {
      std::copy_n(tile.begin(), std::min(filled, length - filled), tile.begin() + filled);
    }
    shorter = {tile.data(), length};
  }
  for (std::size_t start = 0; start < out.size(); start += shorter.size()) {
    const auto count = static_cast<std::int64_t>(std::min(shorter.size(), out.size() - start));
    ForEach(count, kernels::Binary<Op, T>{&out[start], &a[a_repeats ? 0 : start],
                                          &b[b_repeats ? 0 : start]});
  }
}

// All three arrays have one compute type, and are on one device.
template <typename Op>
void Dispatch(NDArray& out, const NDArray& a, const NDArray& b) {
  if (out.size() == 0) return;
  VisitComputeType(out.dtype(), [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_same_v<Op, Divide> && std::is_integral_v<T>) {
      const NDArray divisor = b.To(cpu());
      if (std::ranges::count(divisor.Read<T>(), 0) > 0) {
        Refuse("integer division by zero. Remove the zeros from the divisor, or divide floats.");
      }
    }
    if (!out.device().is_gpu()) return RunOnCpu<Op>(out.Write<T>(), a.Read<T>(), b.Read<T>());
    Work work(out.device());
    work.stream().Launch(
        out.size(), kernels::RepeatingBinary<Op, T>{work.Write<T>(out), work.Read<T>(a), a.size(),
                                                    work.Read<T>(b), b.size()});
  });
}

// Checks the other operand of an operation on `array`, and returns it in the compute type.
NDArray Operand(const char* op, const NDArray& array, const NDArray& other) {
  RequireSameType(op, array, other);
  RequireSameDevice(op, array, other);
  const Shape& whole = array.shape();
  const Shape& part = other.shape();
  if (part.size() > whole.size() || !std::equal(part.rbegin(), part.rend(), whole.rbegin())) {
    Refuse(op, " cannot combine ", Describe(array), " with ", Describe(other),
           ". Give the right side the left side's shape, or the last extents of it.");
  }
  return Widened(other);
}

NDArray Operand(const char* op, const NDArray& array, double number) {
  if (IsInteger(array.dtype())) {
    const double limit = array.dtype() == DType::kInt32 ? 0x1p31 : 0x1p63;
    if (std::trunc(number) != number || number < -limit || number >= limit) {
      Refuse(op, " cannot combine ", Describe(array), " with ", number,
             ", which that type does not hold. Convert the array with AsType.");
    }
  }
  return NDArray::Full({}, number, ComputeDType(array.dtype()), array.device());
}

template <typename Op, typename Right>
NDArray Apply(const NDArray& a, const Right& b) {
  const NDArray right = Operand(Op::kName, a, b);
  NDArray out = NDArray::Empty(a.shape(), right.dtype(), a.device());
  Dispatch<Op>(out, Widened(a), right);
  return As(a.dtype(), out);
}

template <typename Op>
NDArray Apply(double a, const NDArray& b) {
  const NDArray left = Operand(Op::kName, b, a);
  NDArray out = NDArray::Empty(b.shape(), left.dtype(), b.device());
  Dispatch<Op>(out, left, Widened(b));
  return As(b.dtype(), out);
}

template <typename Op, typename Right>
NDArray& ApplyInPlace(NDArray& a, const Right& b) {
  if (a.dtype() != ComputeDType(a.dtype())) {
    a.CopyFrom(Apply<Op>(a, b));
    return a;
  }
  const NDArray right = Operand(Op::kName, a, b);
  Dispatch<Op>(a, a, Overlap(a, right) ? right.Copy() : right);
  return a;
}

}  // namespace

NDArray operator+(const NDArray& a, const NDArray& b) { return Apply<Add>(a, b); }
NDArray operator+(const NDArray& a, double b) { return Apply<Add>(a, b); }
NDArray operator+(double a, const NDArray& b) { return Apply<Add>(a, b); }
NDArray operator-(const NDArray& a, const NDArray& b) { return Apply<Subtract>(a, b); }
NDArray operator-(const NDArray& a, double b) { return Apply<Subtract>(a, b); }
NDArray operator-(double a, const NDArray& b) { return Apply<Subtract>(a, b); }
NDArray operator*(const NDArray& a, const NDArray& b) { return Apply<Multiply>(a, b); }
NDArray operator*(const NDArray& a, double b) { return Apply<Multiply>(a, b); }
NDArray operator*(double a, const NDArray& b) { return Apply<Multiply>(a, b); }
NDArray operator/(const NDArray& a, const NDArray& b) { return Apply<Divide>(a, b); }
NDArray operator/(const NDArray& a, double b) { return Apply<Divide>(a, b); }
NDArray operator/(double a, const NDArray& b) { return Apply<Divide>(a, b); }

NDArray Maximum(const NDArray& a, const NDArray& b) { return Apply<arithmetic::Maximum>(a, b); }
NDArray Maximum(const NDArray& a, double b) { return Apply<arithmetic::Maximum>(a, b); }
NDArray Minimum(const NDArray& a, const NDArray& b) { return Apply<arithmetic::Minimum>(a, b); }
NDArray Minimum(const NDArray& a, double b) { return Apply<arithmetic::Minimum>(a, b); }
NDArray Greater(const NDArray& a, const NDArray& b) { return Apply<arithmetic::Greater>(a, b); }
NDArray Greater(const NDArray& a, double b) { return Apply<arithmetic::Greater>(a, b); }

NDArray& operator+=(NDArray& a, const NDArray& b) { return ApplyInPlace<Add>(a, b); }
NDArray& operator+=(NDArray& a, double b) { return ApplyInPlace<Add>(a, b); }
NDArray& operator-=(NDArray& a, const NDArray& b) { return ApplyInPlace<Subtract>(a, b); }
NDArray& operator-=(NDArray& a, double b) { return ApplyInPlace<Subtract>(a, b); }
NDArray& operator*=(NDArray& a, const NDArray& b) { return ApplyInPlace<Multiply>(a, b); }
NDArray& operator*=(NDArray& a, double b) { return ApplyInPlace<Multiply>(a, b); }
NDArray& operator/=(NDArray& a, const NDArray& b) { return ApplyInPlace<Divide>(a, b); }
NDArray& operator/=(NDArray& a, double b) { return ApplyInPlace<Divide>(a, b); }

}  // namespace kvstore
