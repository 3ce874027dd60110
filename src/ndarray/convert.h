#pragma once

#include <cstddef>
#include <cstdint>

#include "device/stream.h"
#include "kvstore/dtype.h"
#include "kvstore/ndarray.h"
#include "ndarray/element.h"

// Converts elements between types. NDArray, the codecs, the updaters and checkpoints call it, on
// any thread; with a GPU's stream, the conversion is only queued.
namespace kvstore {

// Converts `count` elements, by the rules of NDArray::AsType. The two sides must not overlap.
void Convert(DType from, const std::byte* source, DType to, std::byte* target, std::int64_t count,
             const Stream& stream = {});

// Returns `array` itself if it has that type already, or else a converted copy.
inline NDArray As(DType dtype, const NDArray& array) {
  return array.dtype() == dtype ? array : array.AsType(dtype);
}

// Operations see the half types as float32, which spares each of them two sets of kernels.
inline NDArray Widened(const NDArray& array) { return As(ComputeDType(array.dtype()), array); }

// Like VisitDType, for the compute type of `dtype`.
template <typename F>
decltype(auto) VisitComputeType(DType dtype, F&& f) {
  return VisitDType(dtype, [&]<typename T>(std::type_identity<T>) -> decltype(auto) {
    return f(std::type_identity<ComputeType<T>>{});
  });
}

}  // namespace kvstore
