#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/unique_fd.h"
#include "van/shm_ring.h"

// Maps the memory that the shm van shares with a peer; any van's thread may call it. A forked child
// gets none of it, since it would keep a dead peer's pages. Under `ulimit -v` these mappings get
// only a small part of the limit: the data needs the rest, and a connection can do without them.
namespace kvstore {

// The memory of one shm connection: a ring each way, in a memfd, so that a killed process leaks
// nothing. The dialling van creates it and both vans map it, each on its own thread. Failures throw
// Error.
struct ShmSegment {
  // A multiple of every page size.
  static constexpr std::size_t kControlBytes = std::size_t{64} << 10;
  static constexpr std::size_t kFileBytes = 2 * (kControlBytes + kRingBytes);

  static UniqueFd CreateFile();

  // Refuses a file that could fault when read: one of the wrong size, or that can still shrink.
  static ShmSegment Map(int file);

  RingMemory to_listener;
  RingMemory to_dialer;
};

// Maps part of a peer's arena, read-only. Returns null if there is no room for it.
std::shared_ptr<void> MapArenaWindow(int file, std::uint64_t offset, std::size_t size);

}  // namespace kvstore
