#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kvstore/device.h"
#include "workloads.h"

namespace kvbench {

// CUDA's own copies, with no kvstore: the bounds that it is measured against. Each method returns
// when its copies have ended. Failures throw.
class BareCopies {
 public:
  BareCopies(kvstore::Device gpu, std::size_t bytes) : bytes_(bytes) {
    Check(cudaSetDevice(gpu.index()));
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      void* memory = nullptr;
      Check(cudaMalloc(&memory, bytes));
      on_gpu_[i] = {static_cast<std::byte*>(memory), cudaFree};
      Check(cudaMallocHost(&memory, bytes));
      pinned_[i] = {static_cast<std::byte*>(memory), cudaFreeHost};
      cudaStream_t stream = nullptr;
      Check(cudaStreamCreate(&stream));
      streams_[i] = {stream, cudaStreamDestroy};

      // Zeros can move faster than real data.
      const std::span words(static_cast<std::uint32_t*>(memory), bytes / sizeof(std::uint32_t));
      std::iota(words.begin(), words.end(), 0U);
      for (std::uint32_t& word : words) word *= 2654435761U;
      Check(cudaMemcpy(on_gpu_[i].get(), memory, bytes, cudaMemcpyDefault));
    }
  }

  static std::string ModelOf(kvstore::Device gpu) {
    cudaDeviceProp properties{};
    Check(cudaGetDeviceProperties(&properties, gpu.index()));
    return properties.name;
  }

  void WithinGpu(int times) {
    for (int i = 0; i < times; ++i) {
      Check(cudaMemcpyAsync(on_gpu_[1].get(), on_gpu_[0].get(), bytes_, cudaMemcpyDefault,
                            streams_[0].get()));
    }
    Finish();
  }

  // Each tensor down to pinned memory and another up, both ways at once.
  void BothWays(const Workload& workload) {
    std::size_t offset = 0;
    for (const Shape& shape : workload.shapes) {
      const std::size_t bytes = SizeOf(shape) * sizeof(float);
      Check(cudaMemcpyAsync(pinned_[0].get() + offset, on_gpu_[0].get() + offset, bytes,
                            cudaMemcpyDefault, streams_[0].get()));
      Check(cudaMemcpyAsync(on_gpu_[1].get() + offset, pinned_[1].get() + offset, bytes,
                            cudaMemcpyDefault, streams_[1].get()));
      offset += bytes;
    }
    Finish();
  }

 private:
  static void Check(cudaError_t error) {
    if (error != cudaSuccess)
      throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }

  void Finish() {
    for (const auto& stream : streams_) Check(cudaStreamSynchronize(stream.get()));
  }

  const std::size_t bytes_;
  std::array<std::shared_ptr<std::byte>, 2> on_gpu_;
  std::array<std::shared_ptr<std::byte>, 2> pinned_;
  std::array<std::shared_ptr<std::remove_pointer_t<kvstore::GpuStream>>, 2> streams_;
};

}  // namespace kvbench
