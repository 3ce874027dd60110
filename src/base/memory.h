#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvstore/buffer.h"

// Host memory for tensors and messages: aligned buffers, and pools that reuse them. Every layer
// above allocates through it, on any thread.
namespace kvstore {

std::uint64_t PhysicalMemory();

constexpr std::size_t RoundUp(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

// Uninitialised memory, aligned for vector loads. Throws Error if there is none.
Buffer AllocateBuffer(std::size_t size);

// Returns a part of `whole` that keeps all of it alive.
inline Buffer SliceOf(const Buffer& whole, std::size_t offset, std::size_t size) {
  return {whole.data + offset, size, whole.owner};
}

// Whether `owner` is the only reference left. If so, all that former owners did to the object
// happened before this call returned, so the caller may write to it.
template <typename T>
bool IsSoleOwner(const std::shared_ptr<T>& owner) {
  // use_count() orders nothing, but dropping a copy acquires from those dropped before it. A fence
  // would do too, but ThreadSanitizer does not understand fences.
  return std::shared_ptr<T>(owner).use_count() == 2;
}

// Supplies a BufferPool with memory from outside the heap, such as shared memory. Thread-safe.
class MemorySource {
 public:
  virtual ~MemorySource() = default;
  // The memory lasts as long as the source. If this returns null, the pool uses the heap.
  virtual std::byte* Allocate(std::size_t size) = 0;
  // The pool asks this of each buffer that is returned to it, even one from the heap.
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
  // `source` may be null, for the heap alone.
  explicit BufferPool(std::shared_ptr<MemorySource> source);

  // Returns a buffer as AllocateBuffer does, but reuses an idle one if it can.
  Buffer Take(std::size_t size);
  Buffer CopyOf(const Buffer& source);
  // Trim frees either the buffers that were unused since the last Trim, or all that are idle now.
  enum class Idle { kSinceLastTrim, kNow };
  void Trim(Idle idle);
  // The most memory that Take(size) uses.
  static std::size_t FootprintOf(std::size_t size);

 private:
  struct FreeLists;
  std::shared_ptr<FreeLists> lists_;
};

}  // namespace kvstore
