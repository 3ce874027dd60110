#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "device/host_device.h"
#include "kvstore/device.h"

// Describes a ForEach functor to a Driver with its type erased, so that code which nvcc does not
// compile can launch it. Stream::Launch and LaunchList build these values on the launching thread.
namespace kvstore {

// Calls f(i) for every i in [0, n) on a CUDA stream. Only nvcc sees the definition, in
// cuda_launch.cuh: name each F in its module's kernels.cu, or the library will not link.
template <typename F>
void LaunchOnCuda(const void* functor, std::int64_t n, GpuStream stream);

// Several loops laid end to end, in a GPU's memory. Each starts at a multiple of kTile iterations,
// so one lookup tells a thread which loop it is in.
struct LoopTable {
  static constexpr std::int64_t kTile = 1024;
  // The header of one loop. The loop's functor follows it in memory.
  struct Loop {
    std::int64_t first;
    std::int64_t count;
  };
  static constexpr std::size_t StrideFor(std::size_t functor_bytes) {
    return (functor_bytes + 2 * sizeof(Loop) - 1) / sizeof(Loop) * sizeof(Loop);
  }

  const std::byte* loops;
  const std::int32_t* loop_of_tile;
};

// Runs a table of loops over functors of one type.
template <typename F>
struct EachLoop {
  LoopTable table;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto* loop = reinterpret_cast<const LoopTable::Loop*>(
        table.loops + table.loop_of_tile[i / LoopTable::kTile] * LoopTable::StrideFor(sizeof(F)));
    if (i - loop->first < loop->count) (*reinterpret_cast<const F*>(loop + 1))(i - loop->first);
  }
};

// Whether a LaunchList joins launches of F. Its kernels.cu must then name EachLoop<F> too.
template <typename F>
concept JoinsLaunches = F::kJoinsLaunches;

// A loop's body, as a driver sees it. It borrows the functor.
struct Kernel {
  template <typename F>
  static Kernel Of(const F& functor) {
    static_assert(std::is_trivially_copyable_v<F>, "a GPU is given the functor's bytes");
    Kernel kernel{.functor = &functor, .functor_bytes = sizeof(F)};
    kernel.run_on_host = [](const void* bytes, std::int64_t n) {
      for (std::int64_t i = 0; i < n; ++i) (*static_cast<const F*>(bytes))(i);
    };
#ifdef KVSTORE_WITH_CUDA
    kernel.launch_on_cuda = &LaunchOnCuda<F>;
#endif
    if constexpr (JoinsLaunches<F>) {
      kernel.for_table = [](const LoopTable& table) {
        return Of(reinterpret_cast<const EachLoop<F>&>(table));
      };
    }
    return kernel;
  }

  const void* functor;
  std::size_t functor_bytes;
  // Runs the loop on the CPU, for a test's driver that simulates a GPU.
  void (*run_on_host)(const void* functor, std::int64_t n) = nullptr;
  void (*launch_on_cuda)(const void* functor, std::int64_t n, GpuStream stream) = nullptr;
  // Returns the kernel that runs a table of such loops. Null unless the functor joins launches.
  Kernel (*for_table)(const LoopTable& table) = nullptr;
  // The loop table's GPU memory, so that a simulated GPU can find the addresses in its functors.
  std::span<std::byte> table;
};

}  // namespace kvstore
