#pragma once

#include <algorithm>
#include <cstddef>

// Cache prefetches for loops over many small keys, whose cost is mostly cache misses: fetched
// ahead, the misses overlap. The worker's and the server's lanes call it, and any thread may.
namespace kvstore {

// Fetches as much of an array as the CPU would need to notice that it is being read.
inline void PrefetchStart(const void* array, std::size_t bytes) {
  constexpr std::size_t kLineBytes = 64;
  constexpr std::size_t kMostBytes = 1024;
  for (std::size_t i = 0; i < std::min(bytes, kMostBytes); i += kLineBytes)
    __builtin_prefetch(static_cast<const std::byte*>(array) + i, 0, /*locality=*/2);
}

template <typename T>
void PrefetchObject(const T& object) {
  PrefetchStart(&object, sizeof(T));
}

}  // namespace kvstore
