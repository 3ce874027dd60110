#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "device/kernel.h"

// The CUDA kernel that runs a ForEach functor. Only the kernels.cu files include this header. The
// driver launches their kernels, on whichever thread queues the work.
namespace kvstore {

inline constexpr int kThreadsPerBlock = 256;

// __grid_constant__ lets a functor index its own arrays without being copied to local memory.
template <typename F>
__global__ void __launch_bounds__(kThreadsPerBlock)
    ForEachKernel(std::int64_t n, const __grid_constant__ F f) {
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
  if (i < n) f(i);
}

// A grid has up to 2^39 threads, which is more than any GPU has elements.
template <typename F>
void LaunchOnCuda(const void* functor, std::int64_t n, GpuStream stream) {
  const auto blocks = static_cast<unsigned>((n + kThreadsPerBlock - 1) / kThreadsPerBlock);
  ForEachKernel<<<blocks, kThreadsPerBlock, 0, stream>>>(n, *static_cast<const F*>(functor));
}

}  // namespace kvstore

// Compiles a functor for the GPU. Use it within namespace kvstore.
#define KV_CUDA_KERNEL(...) \
  template void LaunchOnCuda<__VA_ARGS__>(const void*, std::int64_t, GpuStream)

// Like KV_CUDA_KERNEL, for a functor whose launches a LaunchList joins.
#define KV_CUDA_JOINING_KERNEL(...) \
  KV_CUDA_KERNEL(__VA_ARGS__);      \
  KV_CUDA_KERNEL(EachLoop<__VA_ARGS__>)
