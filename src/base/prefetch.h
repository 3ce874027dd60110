#pragma once

#include <algorithm>
#include <cstddef>

// With many small keys, a transfer costs mostly cache misses. Asked for ahead, those overlap.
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
