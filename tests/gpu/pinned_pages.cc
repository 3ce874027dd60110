#include "gpu/pinned_pages.h"

#include <sys/mman.h>

#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>

#include "glog/logging.h"
#include "kvstore/error.h"

namespace kvstore {
namespace {

struct SharedMapping {
  bool writable;
  std::uint64_t file;
  std::uint64_t offset;
};

// Nothing unless one shared mapping has all the bytes.
std::optional<SharedMapping> MappingOf(std::span<std::byte> memory) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string access;
    std::string device;
    SharedMapping found = {};
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access >> found.offset >>
        device >> std::dec >> found.file;
    if (address < begin || address + memory.size() > end || access.back() != 's') continue;
    found.writable = access[1] == 'w';
    found.offset += address - begin;
    return found;
  }
  return std::nullopt;
}

template <typename Position>
bool Overlap(Position a, std::size_t a_size, Position b, std::size_t b_size) {
  return a < b + b_size && b < a + a_size;
}

}  // namespace

absl::Status PinnedPages::Pin(std::span<std::byte> memory, bool writable) {
  const std::optional<SharedMapping> mapping = MappingOf(memory);
  if (!mapping) return absl::InvalidArgumentError("the test device pins only a shared mapping");
  if (writable && !mapping->writable) return absl::InvalidArgumentError("it is read-only");
  if (madvise(memory.data(), memory.size(), MADV_POPULATE_READ) != 0)
    return absl::InvalidArgumentError("it goes past the end of its file");
  const std::lock_guard lock(mutex_);
  for (const auto& [begin, other] : ranges_) {
    if (Overlap(begin, other.size, memory.data(), memory.size()) ||
        (other.file == mapping->file &&
         Overlap(other.offset, other.size, mapping->offset, memory.size()))) {
      return absl::AlreadyExistsError("part of it is pinned already");
    }
  }
  // With no old size, this maps the same pages again.
  void* pages = mremap(memory.data(), 0, memory.size(), MREMAP_MAYMOVE);
  PCHECK(pages != MAP_FAILED);
  ranges_[memory.data()] = {memory.size(), writable, mapping->file, mapping->offset,
                            static_cast<std::byte*>(pages)};
  return absl::OkStatus();
}

void PinnedPages::Unpin(std::byte* memory) {
  const std::lock_guard lock(mutex_);
  const auto range = ranges_.extract(memory);
  CHECK(range) << "it was not pinned";
  munmap(range.mapped().pages, range.mapped().size);
}

std::byte* PinnedPages::Reach(std::span<std::byte> bytes, bool writes) {
  const std::lock_guard lock(mutex_);
  const auto after = ranges_.upper_bound(bytes.data());
  if (after == ranges_.begin()) return nullptr;
  const auto& [begin, range] = *std::prev(after);
  const auto offset = static_cast<std::size_t>(bytes.data() - begin);
  if (offset >= range.size) return nullptr;
  if (bytes.size() > range.size - offset || (writes && !range.writable))
    throw Error(ErrorCode::kUnavailable, "the test device failed to copy: invalid argument.");
  return range.pages + offset;
}

}  // namespace kvstore
