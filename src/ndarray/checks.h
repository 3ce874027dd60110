#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "kvstore/error.h"
#include "kvstore/ndarray.h"
#include "ndarray/access.h"
#include "ndarray/element.h"
#include "ndarray/transfer_index.h"

// Argument checks that the array operations and the C API share. They run on the caller's thread,
// and throw kInvalidArgument with the name of the operation, `op`.
namespace kvstore {

// Throws kInvalidArgument, with `parts` joined as its message.
template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  throw Error(ErrorCode::kInvalidArgument, absl::StrCat(parts...));
}

inline std::string Describe(const NDArray& array) { return Describe(array.dtype(), array.shape()); }

inline void RequireFloats(const char* op, const NDArray& array) {
  if (IsInteger(array.dtype())) {
    Refuse(op, " needs floating-point elements, but got ", Describe(array),
           ". Convert it with AsType.");
  }
}

inline void RequireSameType(const char* op, const NDArray& a, const NDArray& b) {
  if (a.dtype() != b.dtype()) {
    Refuse(op, " got arrays of two types, ", Describe(a), " and ", Describe(b),
           ". Convert one with AsType.");
  }
}

inline void RequireSameDevice(const char* op, const NDArray& a, const NDArray& b) {
  if (a.device() != b.device()) {
    Refuse(op, " got arrays on two devices, ", NameOf(a.device()), " and ", NameOf(b.device()),
           ". Move one with To.");
  }
}

inline void RequireAnAxis(const char* op, const NDArray& array) {
  if (array.shape().empty()) {
    Refuse(op, " needs an axis, but got the scalar ", Describe(array), ". Reshape it to {1}.");
  }
}

// Checks and returns the stream that a caller has named for an array on `device`.
inline Stream CallersStream(const char* op, Device device, GpuStream stream) {
  constexpr std::uintptr_t kCudaStreamPerThread = 2;
  if (!device.is_gpu()) return {};
  if (reinterpret_cast<std::uintptr_t>(stream) == kCudaStreamPerThread) {
    Refuse(op, " got cudaStreamPerThread, which means another stream on each thread. Create one.");
  }
  return {device, stream};
}

// Compares addresses, so that it also detects two wraps of one buffer.
inline bool Overlap(const NDArray& a, const NDArray& b) {
  return ByteRange::Of(ArrayAccess::Bytes(a).data, a.nbytes())
      .Overlaps(ByteRange::Of(ArrayAccess::Bytes(b).data, b.nbytes()));
}

}  // namespace kvstore
