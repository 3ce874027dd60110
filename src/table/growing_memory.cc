#include "table/growing_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/memory.h"
#include "base/memory_limits.h"
#include "kvstore/error.h"

namespace kvstore {
namespace {

// Smaller sizes come from the heap, since a process can have only so many mappings.
constexpr std::size_t kSmallestMapping = std::size_t{64} << 10;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

std::byte* Checked(void* memory, std::size_t bytes) {
  if (memory != nullptr && memory != MAP_FAILED) return static_cast<std::byte*>(memory);
  throw Error(ErrorCode::kResourceExhausted,
              absl::StrCat("out of memory for a table's partition of ", bytes,
                           " bytes. Add servers, or give the table max_bytes or max_age."));
}

std::byte* Zeros(std::size_t bytes) {
  return Checked(bytes < kSmallestMapping ? std::calloc(bytes, 1)
                                          : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                 bytes);
}

}  // namespace

void GrowingMemory::Grow(std::size_t bytes) {
  // Pages of a mapping take no memory until they are written, but they count against `ulimit -v`.
  static const bool addresses_are_scarce = AddressesAreScarce();
  const bool mapped = capacity_ >= kSmallestMapping;
  bytes = std::max(bytes, capacity_ + capacity_ / (!mapped ? 8 : addresses_are_scarce ? 64 : 2));
  const bool huge = bytes >= kHugePage;
  if (bytes >= kSmallestMapping) bytes = RoundUp(bytes, huge ? kHugePage : kSmallestMapping);
  if (mapped && addresses_are_scarce) {
    data_ = Checked(mremap(data_, capacity_, bytes, MREMAP_MAYMOVE), bytes);
  } else if (mapped) {
    // The target is mapped first, since ThreadSanitizer misses a mapping that mremap makes.
    data_ = Checked(mremap(data_, capacity_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, Zeros(bytes)),
                    bytes);
  } else {
    std::byte* larger = Zeros(bytes);
    std::copy_n(data_, capacity_, larger);
    std::free(std::exchange(data_, larger));
  }
  capacity_ = bytes;
  // This is only advice, so a refusal is ignored.
  if (huge) madvise(data_, capacity_, MADV_HUGEPAGE);
}

GrowingMemory::~GrowingMemory() {
  if (capacity_ >= kSmallestMapping) {
    munmap(data_, capacity_);
  } else {
    std::free(data_);
  }
}

}  // namespace kvstore
