#include <algorithm>
#include <limits>

#include "device/driver.h"
#include "kvstore/ops.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/openblas.h"
#include "ndarray/work.h"

namespace kvstore {
namespace {

// Checks the factors, and returns the shape of their product.
Shape ProductShape(const NDArray& a, const NDArray& b, MatMulOptions options) {
  RequireSameType("MatMul", a, b);
  RequireSameDevice("MatMul", a, b);
  RequireFloats("MatMul", a);
  for (const NDArray* factor : {&a, &b}) {
    if (factor->shape().size() != 2) {
      Refuse("MatMul needs matrices, but got ", Describe(*factor), ". Reshape it to two axes.");
    }
    if (std::ranges::max(factor->shape()) > std::numeric_limits<int>::max()) {
      Refuse("MatMul: an extent of ", Describe(*factor),
             " is too large for BLAS. Multiply it in slices.");
    }
  }
  const std::int64_t columns_of_a = a.shape()[options.transpose_a ? 0 : 1];
  const std::int64_t rows_of_b = b.shape()[options.transpose_b ? 1 : 0];
  if (columns_of_a != rows_of_b) {
    Refuse("cannot multiply ", Describe(a), options.transpose_a ? " transposed" : "", " by ",
           Describe(b), options.transpose_b ? " transposed" : "", ": ", columns_of_a,
           " columns meet ", rows_of_b, " rows. Check the factors' order and the transpose flags.");
  }
  return {a.shape()[options.transpose_a ? 1 : 0], b.shape()[options.transpose_b ? 0 : 1]};
}

// All three are float32 or all float64, and `out` overlaps neither factor.
void Gemm(NDArray out, const NDArray& a, const NDArray& b, MatMulOptions options) {
  // BLAS rejects a row length of 0.
  if (a.size() == 0 || b.size() == 0) return out.Fill(0);
  Work work(out.device());
  const MatrixProduct product = {.dtype = out.dtype(),
                                 .rows = static_cast<int>(out.shape()[0]),
                                 .columns = static_cast<int>(out.shape()[1]),
                                 .depth = static_cast<int>(a.shape()[options.transpose_a ? 0 : 1]),
                                 .a = work.Read<std::byte>(a),
                                 .transpose_a = options.transpose_a,
                                 .b = work.Read<std::byte>(b),
                                 .transpose_b = options.transpose_b,
                                 .out = work.Write<std::byte>(out)};
  if (work.stream().on_gpu()) {
    TheDriver().Multiply(work.stream(), product);
  } else {
    MultiplyOnCpu(product);
  }
}

}  // namespace

NDArray MatMul(const NDArray& a, const NDArray& b, MatMulOptions options) {
  const NDArray out =
      NDArray::Empty(ProductShape(a, b, options), ComputeDType(a.dtype()), a.device());
  Gemm(out, Widened(a), Widened(b), options);
  return As(a.dtype(), out);
}

void MatMulInto(const NDArray& out, const NDArray& a, const NDArray& b, MatMulOptions options) {
  const Shape shape = ProductShape(a, b, options);
  if (out.dtype() != a.dtype() || out.shape() != shape) {
    Refuse("MatMulInto: the product is ", Describe(a.dtype(), shape), ", but the output is ",
           Describe(out), ". Give an output of the product's shape and type.");
  }
  RequireSameDevice("MatMulInto", out, a);
  if (out.dtype() != ComputeDType(out.dtype()) || Overlap(out, a) || Overlap(out, b)) {
    NDArray(out).CopyFrom(MatMul(a, b, options));
  } else {
    Gemm(out, a, b, options);
  }
}

void SetMatMulThreads(int threads) {
  if (threads < 1) Refuse("SetMatMulThreads got ", threads, " threads. Give at least 1.");
  SetOpenBlasThreads(threads);
}

}  // namespace kvstore
