#include "base/memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/address_space.h"
#include "base/shared_arena.h"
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
    const std::string remedy = MemoryRemedy("Use smaller arrays, or a machine with more memory.");
    throw Error(ErrorCode::kResourceExhausted,
                absl::StrCat("out of memory for ", size, " bytes. ", remedy));
  }
  return Memory(memory);
}

// Eight classes between powers of two waste at most an eighth.
std::size_t SizeClass(std::size_t size) {
  return RoundUp(size, std::max(std::bit_floor(size) / 8, kAlignment));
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

struct BufferPool::FreeLists {
  struct FreeList {
    // The most recently used buffer is last.
    std::vector<void*> idle;
    // How many buffers at the front of `idle` have been unused since the last trim.
    std::size_t untouched = 0;
  };

  void* Take(std::size_t capacity) {
    std::unique_lock lock(mutex);
    if (FreeList& list = by_size[capacity]; !list.idle.empty()) {
      void* used = list.idle.back();
      list.idle.pop_back();
      list.untouched = std::min(list.untouched, list.idle.size());
      return used;
    }
    lock.unlock();
    if (void* supplied = source ? source->Allocate(capacity) : nullptr) return supplied;
    Memory fresh = Allocate(capacity);
    void* address = fresh.get();
    lock.lock();
    from_heap.emplace(address, std::move(fresh));
    return address;
  }

  bool Release(void* memory, std::size_t capacity) {
    return from_heap.erase(memory) > 0 ||
           source->Release({static_cast<std::byte*>(memory), capacity});
  }

  const std::shared_ptr<MemorySource> source;
  std::mutex mutex;
  absl::flat_hash_map<void*, Memory> from_heap;
  absl::flat_hash_map<std::size_t, FreeList> by_size;
};

BufferPool::BufferPool(std::shared_ptr<MemorySource> source)
    : lists_(std::make_shared<FreeLists>(std::move(source))) {}

Buffer BufferPool::Take(std::size_t size) {
  const std::size_t capacity = SizeClass(size);
  std::shared_ptr<void> owner(lists_->Take(capacity), [lists = lists_, capacity](void* used) {
    if (lists->source && !lists->source->CanReuse({static_cast<std::byte*>(used), capacity}))
      return;
    const std::lock_guard lock(lists->mutex);
    lists->by_size[capacity].idle.push_back(used);
  });
  return {static_cast<std::byte*>(owner.get()), size, std::move(owner)};
}

Buffer BufferPool::CopyOf(const Buffer& source) {
  Buffer copy = Take(source.size);
  std::copy_n(source.data, source.size, copy.data);
  return copy;
}

void BufferPool::Trim(Idle idle) {
  std::size_t freed = 0;
  std::unique_lock lock(lists_->mutex);
  for (auto& [size, list] : lists_->by_size) {
    const std::size_t capacity = size;
    const auto end = idle == Idle::kNow
                         ? list.idle.end()
                         : list.idle.begin() + static_cast<std::ptrdiff_t>(list.untouched);
    const auto kept = std::remove_if(
        list.idle.begin(), end, [&](void* memory) { return lists_->Release(memory, capacity); });
    freed += end - kept;
    list.idle.erase(kept, end);
    list.untouched = list.idle.size();
  }
  lock.unlock();
#ifdef __GLIBC__
  // glibc's free() keeps the pages unless they are at the top of the heap.
  if (freed > 0) malloc_trim(0);
#endif
}

std::size_t BufferPool::FootprintOf(std::size_t size) {
  const std::size_t capacity = SizeClass(size);
  // Shared memory comes in whole pages, and the heap aligns each buffer.
  return capacity >= SharedArena::kSmallestShared ? RoundUp(capacity, getpagesize())
                                                  : capacity + kAlignment;
}

}  // namespace kvstore
