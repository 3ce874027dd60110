#include "base/memory.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <vector>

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

Buffer AllocateBuffer(std::size_t size) {
  std::shared_ptr<void> owner = Allocate(size);
  return {static_cast<std::byte*>(owner.get()), size, std::move(owner)};
}

struct BufferPool::Shelves {
  std::mutex mutex;
  std::unordered_map<std::size_t, std::vector<Memory>> by_size;
};

BufferPool::BufferPool() : shelves_(std::make_shared<Shelves>()) {}

Buffer BufferPool::Take(std::size_t size) {
  const std::size_t capacity = SizeClass(size);
  Memory memory;
  {
    const std::lock_guard lock(shelves_->mutex);
    if (std::vector<Memory>& shelf = shelves_->by_size[capacity]; !shelf.empty()) {
      memory = std::move(shelf.back());
      shelf.pop_back();
    }
  }
  if (!memory) memory = Allocate(capacity);
  std::shared_ptr<void> owner(memory.release(), [shelves = shelves_, capacity](void* used) {
    const std::lock_guard lock(shelves->mutex);
    shelves->by_size[capacity].emplace_back(used);
  });
  return {static_cast<std::byte*>(owner.get()), size, std::move(owner)};
}

Buffer BufferPool::CopyOf(const Buffer& source) {
  Buffer copy = Take(source.size);
  std::copy_n(source.data, source.size, copy.data);
  return copy;
}

}  // namespace kvstore
