#pragma once

#include <cstddef>

namespace kvstore {

// A zero-filled allocation that grows without holding a second copy of itself: a large one is moved
// with mremap, and has huge pages, which random access needs. RecordStore keeps its records and
// index in it. Not thread-safe. Throws Error.
class GrowingMemory {
 public:
  GrowingMemory() = default;
  ~GrowingMemory();
  GrowingMemory(const GrowingMemory&) = delete;
  GrowingMemory& operator=(const GrowingMemory&) = delete;

  std::byte* data() const { return data_; }

  // May move the contents.
  void Reserve(std::size_t bytes) {
    if (bytes > capacity_) Grow(bytes);
  }

 private:
  void Grow(std::size_t bytes);

  std::byte* data_ = nullptr;
  std::size_t capacity_ = 0;
};

}  // namespace kvstore
