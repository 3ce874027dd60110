#pragma once

#include <cstddef>

#include "base/unique_fd.h"
#include "van/shm_ring.h"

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

}  // namespace kvstore
