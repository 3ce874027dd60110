#pragma once

#include <cstdint>

#include "kvstore/export.h"
#include "kvstore/ndarray.h"

// Operations on arrays. Each waits for its operands' transfers, runs on the calling thread or is
// queued on their GPU, and returns a new array on their device unless it says otherwise. A bad
// argument throws kInvalidArgument and changes nothing. Types and devices are never mixed; the half
// types are computed in float32.

namespace kvstore {

// Element by element. `b` has the shape of `a`, or that shape's last extents, and then repeats, as
// a bias does. Integers wrap on overflow, and their division truncates and refuses a zero. A number
// used with an integer array must be an integer of that type.
KVSTORE_API NDArray operator+(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray operator+(const NDArray& a, double b);
KVSTORE_API NDArray operator+(double a, const NDArray& b);
KVSTORE_API NDArray operator-(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray operator-(const NDArray& a, double b);
KVSTORE_API NDArray operator-(double a, const NDArray& b);
KVSTORE_API NDArray operator*(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray operator*(const NDArray& a, double b);
KVSTORE_API NDArray operator*(double a, const NDArray& b);
KVSTORE_API NDArray operator/(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray operator/(const NDArray& a, double b);
KVSTORE_API NDArray operator/(double a, const NDArray& b);
// A NaN on either side gives NaN.
KVSTORE_API NDArray Maximum(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray Maximum(const NDArray& a, double b);
KVSTORE_API NDArray Minimum(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray Minimum(const NDArray& a, double b);
// 1 where a > b and 0 elsewhere, in the type of `a`.
KVSTORE_API NDArray Greater(const NDArray& a, const NDArray& b);
KVSTORE_API NDArray Greater(const NDArray& a, double b);

// These work in place. If `b` overlaps `a`, it counts with the values it had before the call.
KVSTORE_API NDArray& operator+=(NDArray& a, const NDArray& b);
KVSTORE_API NDArray& operator+=(NDArray& a, double b);
KVSTORE_API NDArray& operator-=(NDArray& a, const NDArray& b);
KVSTORE_API NDArray& operator-=(NDArray& a, double b);
KVSTORE_API NDArray& operator*=(NDArray& a, const NDArray& b);
KVSTORE_API NDArray& operator*=(NDArray& a, double b);
KVSTORE_API NDArray& operator/=(NDArray& a, const NDArray& b);
KVSTORE_API NDArray& operator/=(NDArray& a, double b);

KVSTORE_API NDArray operator-(const NDArray& a);
KVSTORE_API NDArray Abs(const NDArray& a);
// These three need a floating-point type.
KVSTORE_API NDArray Sqrt(const NDArray& a);
KVSTORE_API NDArray Exp(const NDArray& a);
KVSTORE_API NDArray Log(const NDArray& a);

// The sum and the L2 norm of all elements, accumulated in double in an order that is the same on
// every machine. 0 if there are none.
KVSTORE_API double Sum(const NDArray& a);
KVSTORE_API double Norm(const NDArray& a);
// Sums along `axis`, which the result lacks. -1 is the last axis.
KVSTORE_API NDArray Sum(const NDArray& a, int axis);
// The int64 position of the first maximum along the last axis. A NaN counts as the maximum.
KVSTORE_API NDArray ArgMax(const NDArray& a);
// Normalises along the last axis. It needs a floating-point type.
KVSTORE_API NDArray Softmax(const NDArray& a);

// In these two, `indices` is of an integer type, and an index out of range is refused. On a GPU
// that check waits for the indices, so Take also accepts them from the CPU.
// Adds a last axis of extent `classes`, which is 1 at the index and 0 elsewhere.
KVSTORE_API NDArray OneHot(const NDArray& indices, std::int64_t classes,
                           DType dtype = DType::kFloat32);
// Copies the rows of `a` that `indices` names. The shape of `indices` replaces the first axis.
KVSTORE_API NDArray Take(const NDArray& a, const NDArray& indices);

// Which factors of a product to transpose, as in MatMul(x, y, {.transpose_a = true}).
struct MatMulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};

// The product of two floating-point matrices.
KVSTORE_API NDArray MatMul(const NDArray& a, const NDArray& b, MatMulOptions options = {});
// Like MatMul, but writes over the elements of `out`, which may overlap the factors.
KVSTORE_API void MatMulInto(const NDArray& out, const NDArray& a, const NDArray& b,
                            MatMulOptions options = {});
// Sets how many threads OpenBLAS uses, for the whole process; at first, one per core. Call it while
// no product is running. Workers that share a machine are faster with 1.
KVSTORE_API void SetMatMulThreads(int threads);

// Floating-point values spread evenly between `low` and `high`. The same arguments give the same
// bits on every machine and device.
KVSTORE_API NDArray RandomUniform(Shape shape, double low, double high, std::uint64_t seed,
                                  DType dtype = DType::kFloat32, Device device = cpu());

}  // namespace kvstore
