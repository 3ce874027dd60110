#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>

namespace kvstore {

// A mapping of shared memory that a GPU could copy from directly, if it were pinned. The shm van
// and the staging pools declare their mappings, and device/pinned_memory finds one by an address.
// So a van can lend a peer's memory to a GPU without knowing of GPUs. Thread-safe.
class HostRegion {
 public:
  struct Layout {
    std::byte* begin;
    std::size_t size;
    bool writable;
    // Whether the same pages are mapped again right after the region, as a ring's are.
    bool mirrored = false;
  };

  // `mapping` keeps the memory mapped. The region can be found while the result lives.
  static std::shared_ptr<HostRegion> Declare(Layout layout, std::shared_ptr<void> mapping);
  // Returns the region that contains `address`, or null.
  static std::shared_ptr<HostRegion> Find(const std::byte* address);

  HostRegion(Layout mapped, std::shared_ptr<void> owner)
      : layout(mapped), mapping(std::move(owner)), backed_bytes(mapped.size) {}
  ~HostRegion();
  HostRegion(const HostRegion&) = delete;
  HostRegion& operator=(const HostRegion&) = delete;

  const Layout layout;
  const std::shared_ptr<void> mapping;
  // How many bytes of the region lie before the end of its file.
  std::atomic<std::size_t> backed_bytes;

  // The device layer's record of what it has pinned, and the lock for that.
  std::mutex pins_mutex;
  std::shared_ptr<void> pins;
};

}  // namespace kvstore
