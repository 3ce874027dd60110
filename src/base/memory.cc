#include "base/memory.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kvstore/error.h"

namespace kvstore {
namespace {

constexpr std::size_t kAlignment = 64;

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<void, Free>;

Memory Allocate(std::size_t size) {
  void* memory = nullptr;
  if (posix_memalign(&memory, kAlignment, std::max<std::size_t>(size, 1)) != 0) {
    throw Error(ErrorCode::kResourceExhausted,
                absl::StrCat("out of memory for ", size,
                             " bytes. Use smaller arrays, or a machine with more memory."));
  }
  return Memory(memory);
}

// Eight classes between powers of two waste at most an eighth.
std::size_t SizeClass(std::size_t size) {
  const std::size_t step = std::max(std::bit_floor(size) / 8, kAlignment);
  return (size + step - 1) / step * step;
}

}  // namespace

std::uint64_t PhysicalMemory() {
  static const auto bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  return bytes;
}

Buffer AllocateBuffer(std::size_t size) {
  std::shared_ptr<void> owner = Allocate(size);
  return {static_cast<std::byte*>(owner.get()), size, std::move(owner)};
}

struct BufferPool::Shelves {
  void* Take(std::size_t capacity) {
    std::unique_lock lock(mutex);
    if (std::vector<void*>& shelf = by_size[capacity]; !shelf.empty()) {
      void* used = shelf.back();
      shelf.pop_back();
      return used;
    }
    lock.unlock();
    if (void* supplied = source ? source->Allocate(capacity) : nullptr) return supplied;
    Memory fresh = Allocate(capacity);
    lock.lock();
    return allocated.emplace_back(std::move(fresh)).get();
  }

  const std::shared_ptr<MemorySource> source;
  std::mutex mutex;
  std::vector<Memory> allocated;
  absl::flat_hash_map<std::size_t, std::vector<void*>> by_size;
};

BufferPool::BufferPool(std::shared_ptr<MemorySource> source)
    : shelves_(std::make_shared<Shelves>(std::move(source))) {}

Buffer BufferPool::Take(std::size_t size) {
  const std::size_t capacity = SizeClass(size);
  std::shared_ptr<void> owner(shelves_->Take(capacity), [shelves = shelves_, capacity](void* used) {
    if (shelves->source && !shelves->source->CanReuse({static_cast<std::byte*>(used), capacity}))
      return;
    const std::lock_guard lock(shelves->mutex);
    shelves->by_size[capacity].push_back(used);
  });
  return {static_cast<std::byte*>(owner.get()), size, std::move(owner)};
}

Buffer BufferPool::CopyOf(const Buffer& source) {
  Buffer copy = Take(source.size);
  std::copy_n(source.data, source.size, copy.data);
  return copy;
}

}  // namespace kvstore
