#include <cmath>
#include <utility>

#include "kvstore/ops.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/kernels.h"
#include "ndarray/work.h"

namespace kvstore {

NDArray RandomUniform(Shape shape, double low, double high, std::uint64_t seed, DType dtype,
                      Device device) {
  if (IsInteger(dtype)) {
    Refuse("RandomUniform cannot make ", Describe(dtype, shape),
           ". Ask for a floating-point type, and convert with AsType.");
  }
  if (low > high || !std::isfinite(high - low)) {
    Refuse("RandomUniform got the range [", low, ", ", high,
           "]. Give a finite one, with low <= high.");
  }
  NDArray out = NDArray::Empty(std::move(shape), ComputeDType(dtype), device);
  // The seed is scrambled, so that related seeds do not give shifted copies of one sequence.
  const std::uint64_t state = kernels::SplitMix64(seed, 0);
  VisitComputeType(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_floating_point_v<T>) {
      Work work(device);
      work.ForEach(out.size(), kernels::Uniform<T>{work.Write<T>(out), low, high - low, state});
    }
  });
  return As(dtype, out);
}

}  // namespace kvstore
