#include "van/shm_mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "base/address_space.h"
#include "base/close_on_fork.h"
#include "base/host_region.h"
#include "base/resources.h"
#include "kvstore/error.h"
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

constexpr std::size_t kControlBytes = ShmSegment::kControlBytes;
static_assert(sizeof(RingControl) <= kControlBytes && kRingBytes % kControlBytes == 0);

// Maps a ring's control block at `offset`, and then its bytes twice in a row.
RingMemory MapRing(int file, std::size_t offset) {
  constexpr int kWritable = PROT_READ | PROT_WRITE;
  // The first mapping is too long, to reserve the addresses that the second then takes over.
  std::shared_ptr<void> whole =
      MapWithin(kRingsShare, kControlBytes + 2 * kRingBytes, kWritable, file, offset);
  if (!whole) ThrowExhausted("map shared memory", errno);
  auto* base = static_cast<std::byte*>(whole.get());
  std::byte* data = base + kControlBytes;
  void* mirror = data + kRingBytes;
  if (!MapAt(mirror, kRingBytes, kWritable, file, offset + kControlBytes))
    ThrowExhausted("map shared memory", errno);
  return {reinterpret_cast<RingControl*>(base), data,
          HostRegion::Declare({data, kRingBytes, /*writable=*/true, /*mirrored=*/true},
                              std::move(whole))};
}

}  // namespace

UniqueFd ShmSegment::CreateFile() {
  UniqueFd file =
      AdoptOrThrow(memfd_create("kvstore", MFD_CLOEXEC | MFD_ALLOW_SEALING), "shared memory");
  CloseOnFork(file.get());
  if (TEMP_FAILURE_RETRY(ftruncate(file.get(), kFileBytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    ThrowExhausted("size shared memory", errno);
  }
  return file;
}

ShmSegment ShmSegment::Map(int file) {
  const int seals = fcntl(file, F_GET_SEALS);
  struct stat status = {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file, &status) != 0 ||
      status.st_size != kFileBytes) {
    throw Error(ErrorCode::kFailedPrecondition,
                "the peer's shared memory is unsealed or of the wrong size. Run one version of "
                "kvstore on every node.");
  }
  return {.to_listener = MapRing(file, 0), .to_dialer = MapRing(file, kFileBytes / 2)};
}

std::shared_ptr<void> MapArenaWindow(int file, std::uint64_t offset, std::size_t size) {
  return MapWithin(kWindowsShare, size, PROT_READ, file, offset);
}

}  // namespace kvstore
