#pragma once

#include <string>

#include "kvstore/export.h"

struct CUstream_st;

namespace kvstore {

// The same type as cudaStream_t. Null is CUDA's default stream.
using GpuStream = CUstream_st*;

class Device;

// The GPU that CUDA gives this number. Throws kNotFound, with the reason, if there is none.
KVSTORE_API Device gpu(int index);

// Where an array's elements are: with the CPU, or on a GPU that exists.
class Device {
 public:
  // The default device is the CPU.
  constexpr Device() = default;

  constexpr bool is_gpu() const { return index_ >= 0; }
  // A GPU's number, or -1.
  constexpr int index() const { return index_; }

  constexpr bool operator==(const Device&) const = default;

 private:
  friend Device gpu(int index);
  constexpr explicit Device(int index) : index_(index) {}

  int index_ = -1;
};

constexpr Device cpu() { return {}; }

// Returns 0 without a driver, or in a build without CUDA. After this or gpu() has been called, a
// forked child cannot use GPUs.
KVSTORE_API int NumGpus();

// "cpu", "gpu(0)" and so on.
KVSTORE_API std::string NameOf(Device device);

}  // namespace kvstore
