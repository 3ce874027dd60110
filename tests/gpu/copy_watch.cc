#include "gpu/copy_watch.h"

#include <algorithm>
#include <atomic>

#include "gpu/rig.h"

namespace kvstore {
namespace {

std::atomic<bool> watching = false;
std::atomic<std::size_t> copied = 0;

void NoteCopy(const void* to, const void* from, std::size_t size) {
  if (!watching || size < sizeof(float)) return;
  const auto* bytes = static_cast<const unsigned char*>(from);
  // A header can have a few such bytes by chance.
  const std::size_t run = std::min<std::size_t>(size, 8);
  if (std::search_n(bytes, bytes + size, run, CopyWatch::kWatchedByte) == bytes + size) return;
  if (Rig::Get().IsPinned(from) || Rig::Get().IsPinned(to)) copied += size;
}

}  // namespace

CopyWatch::CopyWatch() {
  copied = 0;
  watching = true;
}

CopyWatch::~CopyWatch() { watching = false; }

std::size_t CopyWatch::bytes() { return copied; }

}  // namespace kvstore

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {
void* __real_memcpy(void* to, const void* from, std::size_t size);
void* __real_memmove(void* to, const void* from, std::size_t size);

void* __wrap_memcpy(void* to, const void* from, std::size_t size) {
  kvstore::NoteCopy(to, from, size);
  return __real_memcpy(to, from, size);
}

void* __wrap_memmove(void* to, const void* from, std::size_t size) {
  kvstore::NoteCopy(to, from, size);
  return __real_memmove(to, from, size);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
