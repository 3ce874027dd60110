#include "van/shm_mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "base/address_space.h"
#include "base/resources.h"
#include "van/poller.h"

namespace kvstore {
namespace {

// Mappings stop at these fractions of `ulimit -v`. Windows stop first, so that rings find room.
constexpr std::uint64_t kRingsShare = 8;
constexpr std::uint64_t kWindowsShare = 16;

std::atomic<std::uint64_t> mapped_for_peers = 0;

bool MapAt(void*& address, std::size_t size, int protection, int file, std::uint64_t offset) {
  const int flags = address != nullptr ? MAP_SHARED | MAP_FIXED : MAP_SHARED;
  address = mmap(address, size, protection, flags, file, static_cast<off_t>(offset));
  if (address == MAP_FAILED) return false;
  madvise(address, size, MADV_DONTFORK);
  return true;
}

// Returns null, with errno set, if mapping fails or would take more than 1/`share` of the limit.
std::shared_ptr<void> MapWithin(std::uint64_t share, std::size_t size, int protection, int file,
                                std::uint64_t offset) {
  if (mapped_for_peers + size > AddressSpaceLimit() / share || !HasAddressSpaceFor(size)) {
    errno = ENOMEM;
    return nullptr;
  }
  void* address = nullptr;
  if (!MapAt(address, size, protection, file, offset)) return nullptr;
  mapped_for_peers += size;
  return {address, [size, process = getpid()](void* mapped) {
            mapped_for_peers -= size;
            // A forked child lacks the mapping, and may have put something else at that address.
            if (getpid() == process) munmap(mapped, size);
          }};
}

}  // namespace

std::shared_ptr<void> MapRingMemory(int file, std::uint64_t offset, std::size_t prefix,
                                    std::size_t mirrored) {
  constexpr int kWritable = PROT_READ | PROT_WRITE;
  // The first mapping is too long, to reserve the addresses that the second then takes over.
  std::shared_ptr<void> whole =
      MapWithin(kRingsShare, prefix + 2 * mirrored, kWritable, file, offset);
  if (!whole) ThrowExhausted("map shared memory", errno);
  void* mirror = static_cast<std::byte*>(whole.get()) + prefix + mirrored;
  if (!MapAt(mirror, mirrored, kWritable, file, offset + prefix))
    ThrowExhausted("map shared memory", errno);
  return whole;
}

std::shared_ptr<void> MapArenaWindow(int file, std::uint64_t offset, std::size_t size) {
  return MapWithin(kWindowsShare, size, PROT_READ, file, offset);
}

}  // namespace kvstore
