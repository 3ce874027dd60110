#include <cmath>
#include <utility>

#include "kvstore/ops.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/for_each.h"

namespace kvstore {
namespace {

// Output number `index`, from 0, of the SplitMix64 generator that starts in `state`.
KV_HOST_DEVICE std::uint64_t SplitMix64(std::uint64_t state, std::uint64_t index) {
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

}  // namespace

NDArray RandomUniform(Shape shape, double low, double high, std::uint64_t seed, DType dtype) {
  if (IsInteger(dtype)) {
    Refuse("RandomUniform cannot make ", Describe(dtype, shape),
           ". Ask for a floating-point type, and convert with AsType.");
  }
  if (low > high || !std::isfinite(high - low)) {
    Refuse("RandomUniform got the range [", low, ", ", high,
           "]. Give a finite one, with low <= high.");
  }
  NDArray out = NDArray::Empty(std::move(shape), ComputeDType(dtype));
  // Scrambled, so that no simple relation between seeds makes one stream a shift of another.
  const std::uint64_t state = SplitMix64(seed, 0);
  VisitComputeType(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_floating_point_v<T>) {
      ForEach(out.size(), Uniform<T>{out.Write<T>().data(), low, high - low, state});
    }
  });
  return As(dtype, out);
}

}  // namespace kvstore
