#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "device/kernel.h"
#include "device/stream.h"
#include "kvstore/dtype.h"

struct CUevent_st;

// The interface between the library and CUDA, which tests replace with a simulated GPU. The rest of
// src/device calls it, as does NDArray for products and wrapped memory, on any thread.
namespace kvstore {

using GpuEvent = CUevent_st*;

// out[rows, columns] = a[rows, depth] * b[depth, columns], row-major, of float32 or float64. A
// transposed factor is stored with its extents the other way round. No extent is 0.
struct MatrixProduct {
  DType dtype;
  int rows, columns, depth;
  const std::byte* a;
  bool transpose_a;
  const std::byte* b;
  bool transpose_b;
  std::byte* out;

  int a_row_length() const { return transpose_a ? rows : depth; }
  int b_row_length() const { return transpose_b ? depth : columns; }
};

// Each call has CUDA's semantics, and one that takes a stream only queues its work. Failures throw
// Error. Thread-safe.
class Driver {
 public:
  virtual ~Driver() = default;

  // Returns 1 or more, or the reason why there is no GPU.
  virtual absl::StatusOr<int> CountGpus() = 0;

  // The stream lasts as long as the process. An urgent stream's kernels go ahead of others'.
  virtual GpuStream CreateStream(Device device, bool urgent) = 0;
  virtual bool Idle(const Stream& stream) = 0;

  virtual GpuEvent Record(const Stream& stream) = 0;
  virtual void WaitFor(const Stream& stream, GpuEvent event) = 0;
  virtual bool Done(Device device, GpuEvent event) = 0;
  virtual void DestroyEvent(Device device, GpuEvent event) noexcept = 0;

  // These two use a memory pool, and take effect in the stream's order.
  virtual std::byte* Allocate(const Stream& stream, std::size_t size) = 0;
  virtual void Free(const Stream& stream, std::byte* memory) noexcept = 0;
  // Lets every GPU reach the pages that are mapped there now, even if others take their place. They
  // must lie within their file, and none may be pinned already.
  virtual absl::Status Pin(Device user, std::span<std::byte> memory, bool writable) = 0;
  // Blocks until every running kernel has ended.
  virtual void Unpin(Device user, std::byte* memory) noexcept = 0;
  virtual bool Holds(Device device, const void* memory) = 0;

  // Lets two GPUs copy to each other, if they can.
  virtual bool MakePeers(Device a, Device b) = 0;
  // One side is on the stream's GPU, and the other on that GPU, a peer or the host. A host range
  // that starts in pinned memory must end in the same pinned range. If the host range is not
  // pinned, this may block until the stream has reached the copy.
  virtual void Copy(const Stream& stream, Address to, Address from, std::size_t size) = 0;
  // Queues copies that may run in any order, each within the GPU or to or from pinned memory.
  // `stream` must be one of the library's own.
  virtual void CopyAll(const Stream& stream, std::span<const MemoryCopy> copies) = 0;

  virtual void Launch(const Stream& stream, std::int64_t n, const Kernel& kernel) = 0;
  virtual void Multiply(const Stream& stream, const MatrixProduct& product) = 0;
};

// Returns null in a build without CUDA.
std::unique_ptr<Driver> MakeCudaDriver();

// GPUs belong to the process, so there is one driver: CUDA's, unless a test has installed another
// before the first use of a GPU.
void InstallDriver(std::unique_ptr<Driver> driver);
// Call this only with a GPU's Device in hand, which proves that there is a driver.
Driver& TheDriver();

}  // namespace kvstore
