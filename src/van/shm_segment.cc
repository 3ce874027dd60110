#include "van/shm_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/close_on_fork.h"
#include "base/host_region.h"
#include "kvstore/error.h"
#include "van/poller.h"
#include "van/shm_mapping.h"

namespace kvstore {
namespace {

constexpr std::size_t kControlBytes = ShmSegment::kControlBytes;
static_assert(sizeof(RingControl) <= kControlBytes && kRingBytes % kControlBytes == 0);

RingMemory MapRing(int file, std::size_t offset) {
  std::shared_ptr<void> owner = MapRingMemory(file, offset, kControlBytes, kRingBytes);
  auto* base = static_cast<std::byte*>(owner.get());
  std::byte* data = base + kControlBytes;
  return {reinterpret_cast<RingControl*>(base), data,
          HostRegion::Declare({data, kRingBytes, /*writable=*/true, /*mirrored=*/true},
                              std::move(owner))};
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

}  // namespace kvstore
