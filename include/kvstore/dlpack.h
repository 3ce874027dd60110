#pragma once

#include "kvstore/device.h"
#include "kvstore/export.h"
#include "kvstore/ndarray.h"

// dlpack/dlpack.h defines this. Include that header to use its members.
struct DLManagedTensor;

// Arrays to and from other libraries, with no copy. `stream` is the one in which the other library
// works on the elements, and is ignored for the CPU.

namespace kvstore {

// Waits for the array's transfers, and makes `stream` follow its queued work. The caller calls the
// tensor's deleter, and keeps `stream` alive until then. The other library's use is not guarded.
KVSTORE_API DLManagedTensor* ToDLPack(const NDArray& array, GpuStream stream = nullptr);

// As NDArray::Wrap, with the tensor as owner. Refuses a tensor that is not dense and row-major, or
// of another type or device than arrays have; it is then still the caller's.
KVSTORE_API NDArray FromDLPack(DLManagedTensor* tensor, GpuStream stream = nullptr);

}  // namespace kvstore
