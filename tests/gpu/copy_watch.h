#pragma once

#include <cstddef>

namespace kvstore {

// Counts the tensors' bytes that this program's own code copies into or out of pinned memory, which
// only a worker has. The linker sends every memcpy and memmove here, so the library has no part in
// the count. A tensor is known by its bytes, which are all kWatchedByte.
class CopyWatch {
 public:
  static constexpr unsigned char kWatchedByte = 0x3c;

  CopyWatch();
  ~CopyWatch();
  CopyWatch(const CopyWatch&) = delete;
  CopyWatch& operator=(const CopyWatch&) = delete;

  static std::size_t bytes();
};

}  // namespace kvstore
