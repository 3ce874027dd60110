#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvstore/buffer.h"

namespace kvstore {

std::uint64_t PhysicalMemory();

// Uninitialised memory, aligned for vector loads. Throws Error if there is none.
Buffer AllocateBuffer(std::size_t size);

// A part of `whole` that keeps it alive.
inline Buffer SliceOf(const Buffer& whole, std::size_t offset, std::size_t size) {
  return {whole.data + offset, size, whole.owner};
}

// If true, whatever the earlier owners did with what it owns happened before this call returned.
template <typename T>
bool IsSoleOwner(const std::shared_ptr<T>& owner) {
  // use_count() orders nothing, but dropping a copy acquires from those dropped before it. A fence
  // would do too, but ThreadSanitizer does not understand fences.
  return std::shared_ptr<T>(owner).use_count() == 2;
}

// Where a BufferPool gets memory that is not the heap's. Thread-safe.
class MemorySource {
 public:
  virtual ~MemorySource() = default;
  // Lasts as long as the source. With null, the pool takes it from the heap.
  virtual std::byte* Allocate(std::size_t size) = 0;
  // Asked of each buffer that comes back, from the heap too.
  virtual bool CanReuse(const Buffer& /*used*/) const { return true; }
  // Gives the pages of an unused allocation back to the system, for good. Returns false if it
  // cannot, and the pool then keeps it.
  virtual bool Release(const Buffer& /*unused*/) { return false; }
};

// Reuses buffers, because copying into fresh pages is five times slower than into used ones. Until
// it is trimmed, it keeps as much as was ever out at once, for each size class. Thread-safe;
// buffers may outlive the pool.
class BufferPool {
 public:
  BufferPool() : BufferPool(nullptr) {}
  // `source` may be null.
  explicit BufferPool(std::shared_ptr<MemorySource> source);

  // Like AllocateBuffer.
  Buffer Take(std::size_t size);
  Buffer CopyOf(const Buffer& source);
  // Frees the buffers that have not been out since the last call, or all that are not out now.
  enum class Idle { kSinceLastTrim, kNow };
  void Trim(Idle idle);
  // The most memory that Take(size) uses.
  static std::size_t FootprintOf(std::size_t size);

 private:
  struct Shelves;
  std::shared_ptr<Shelves> shelves_;
};

}  // namespace kvstore
