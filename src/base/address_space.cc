#include "base/address_space.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "base/memory_limits.h"
#include "base/resources.h"
#include "kvstore/error.h"

namespace kvstore {
namespace {

constexpr std::uint64_t kHeadroomBytes = std::uint64_t{8} << 20;
constexpr std::size_t kReserveBytes = std::size_t{4} << 20;
// One malloc arena for each this many bytes keeps the arenas under a sixteenth of the limit.
constexpr std::uint64_t kLimitPerMallocArena = std::uint64_t{1} << 30;

std::atomic<void*> address_reserve = nullptr;

void ReplaceReserve(void* next) {
  if (void* old = address_reserve.exchange(next)) munmap(old, kReserveBytes);
}

}  // namespace

std::optional<std::uint64_t> AddressSpaceLeft() {
  const std::uint64_t limit = AddressSpaceLimit();
  if (limit == RLIM_INFINITY) return std::nullopt;
  return limit - std::min(limit, MappedBytes());
}

bool HasAddressSpaceFor(std::uint64_t bytes) {
  const std::optional<std::uint64_t> left = AddressSpaceLeft();
  return !left || *left >= bytes + kHeadroomBytes;
}

void RequireAddressSpace(std::uint64_t bytes, std::string_view action) {
  if (HasAddressSpaceFor(bytes)) return;
  const std::string remedy = MemoryRemedy();
  throw Error(
      ErrorCode::kResourceExhausted,
      absl::StrFormat("cannot %s, which needs room for %s. %s", std::string(action),
                      FormatMebibytes(static_cast<std::int64_t>(bytes + kHeadroomBytes)), remedy));
}

std::string MemoryRemedy(std::string_view otherwise) {
  const std::uint64_t limit = AddressSpaceLimit();
  if (limit == RLIM_INFINITY) return std::string(otherwise);
  const std::uint64_t mapped = MappedBytes();
  ReplaceReserve(nullptr);
  return absl::StrFormat(
      "This process has used %s of its %s of address space. Raise that limit (ulimit -v).",
      FormatMebibytes(static_cast<std::int64_t>(mapped)),
      FormatMebibytes(static_cast<std::int64_t>(limit)));
}

void ConserveAddressSpace() {
  const std::uint64_t limit = AddressSpaceLimit();
  if (limit == RLIM_INFINITY) return;
#ifdef __GLIBC__
  // Left alone, glibc makes up to eight arenas for each core.
  const std::uint64_t arenas = std::max<std::uint64_t>(limit / kLimitPerMallocArena, 1);
  if (std::getenv("MALLOC_ARENA_MAX") == nullptr && arenas < std::uint64_t{8} * UsableCores())
    mallopt(M_ARENA_MAX, static_cast<int>(arenas));
#endif
  if (address_reserve.load() != nullptr) return;
  void* reserve = mmap(nullptr, kReserveBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserve != MAP_FAILED) ReplaceReserve(reserve);
}

}  // namespace kvstore
