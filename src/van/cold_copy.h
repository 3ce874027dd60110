#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvstore {

// Copies into memory that is not in the cache, with stores that bypass it. That is twice as fast as
// memcpy, which first reads what it overwrites unless it is given many megabytes. The shm van calls
// it, on its own thread, to deliver a body into the user's array.
inline void CopyToColdMemory(std::byte* to, const std::byte* from, std::size_t size) {
#ifdef __SSE2__
  // A smaller array may well be in the cache, and should stay there.
  constexpr std::size_t kSmallestCold = std::size_t{256} << 10;
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kAhead = 4096;
  if (size >= kSmallestCold) {
    const std::byte* end = from + size;
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    to = std::copy_n(from, head, to);
    for (from += head; static_cast<std::size_t>(end - from) >= kLine; from += kLine, to += kLine) {
      __builtin_prefetch(from + std::min<std::size_t>(kAhead, end - from), 0, /*locality=*/2);
      for (std::size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
      }
    }
    // Streaming stores are weakly ordered, and need this fence.
    _mm_sfence();
    size = end - from;
  }
#endif
  std::copy_n(from, size, to);
}

}  // namespace kvstore
