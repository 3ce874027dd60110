#pragma once

#include <cstddef>
#include <cstring>

// Copies and prefetches single rows. The loops that gather and scatter a table's rows call it, in
// workers and servers, on any thread.
namespace kvstore {

// Like memcpy, but inlined for the usual widths of a row.
inline void CopyRow(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t kPiece = 32;
  if (bytes == sizeof(float)) {
    std::memcpy(to, from, sizeof(float));
  } else if (bytes % kPiece == 0 && bytes <= 8 * kPiece) {
    for (std::size_t i = 0; i < bytes; i += kPiece) {
      std::memcpy(to + i, from + i, kPiece);
      // Without this barrier, the compiler turns the loop back into a call of memcpy.
      asm("" ::: "memory");
    }
  } else {
    std::memcpy(to, from, bytes);
  }
}

// Prefetches a row's first cache lines. The hardware finds a long row's others by itself.
inline void PrefetchRow(const std::byte* row, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  const std::size_t reach = bytes < 4 * kLine ? bytes : 4 * kLine;
  for (std::size_t i = 0; i < reach; i += kLine) __builtin_prefetch(row + i);
  if (reach > 0) __builtin_prefetch(row + reach - 1);
}

// How many rows ahead a loop prefetches: enough to cover the latency of memory.
inline constexpr std::size_t kPrefetchDistance = 16;

}  // namespace kvstore
