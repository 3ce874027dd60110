#pragma once

#include <cstdint>

#include "device/host_device.h"
#include "device/stream.h"

// ForEach, the one loop that runs element-wise code on any device. The array operations, the
// updaters, the codecs and the tables call it. A CPU loop runs on the calling thread.
namespace kvstore {
namespace loops {

// Each loop takes its own copy of the functor, so that no store can alias the functor's members,
// and is flattened, so that all of the functor is compiled for the loop's instruction set.
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wpass-failed"  // Some functors call libm, and stay scalar.
#define KV_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define KV_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

template <class F>
__attribute__((flatten)) void Baseline(std::int64_t n, F f) {
  KV_INDEPENDENT_ITERATIONS
  for (std::int64_t i = 0; i < n; ++i) f(i);
}

#ifdef __x86_64__
template <class F>
__attribute__((flatten, target("avx2"))) void Avx2(std::int64_t n, F f) {
  KV_INDEPENDENT_ITERATIONS
  for (std::int64_t i = 0; i < n; ++i) f(i);
}

template <class F>
__attribute__((flatten, target("avx512f,avx512bw,avx512dq,avx512vl"))) void Avx512(std::int64_t n,
                                                                                   F f) {
  KV_INDEPENDENT_ITERATIONS
  for (std::int64_t i = 0; i < n; ++i) f(i);
}

// These read a word that the runtime fills in at load time.
inline bool HasAvx2() { return __builtin_cpu_supports("avx2"); }
inline bool HasAvx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

#undef KV_INDEPENDENT_ITERATIONS
#ifdef __clang__
#pragma clang diagnostic pop
#endif

}  // namespace loops

// Calls f(i) for every i in [0, n), in any order, with the widest vectors that this CPU has.
//
// No iteration may touch what another writes: an output may be exactly an input, but may not
// overlap one in part. `f` must hold its pointers and constants by value.
template <class F>
void ForEach(std::int64_t n, F f) {
#ifdef __x86_64__
  if (loops::HasAvx512()) return loops::Avx512(n, f);
  if (loops::HasAvx2()) return loops::Avx2(n, f);
#endif
  loops::Baseline(n, f);
}

// Runs the loop on the stream's device. On a GPU it is only queued.
template <class F>
void ForEach(const Stream& stream, std::int64_t n, F f) {
  stream.on_gpu() ? stream.Launch(n, f) : ForEach(n, f);
}

}  // namespace kvstore
