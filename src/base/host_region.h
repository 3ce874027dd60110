#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>

namespace kvstore {

// A mapping of shared memory that a GPU could copy from directly, if it were pinned. Whoever maps
// it declares it, and the device layer finds it by an address. So a van can lend a peer's memory to
// a GPU without knowing of GPUs. Thread-safe.
class HostRegion {
 public:
  struct Layout {
    std::byte* begin;
    std::size_t size;
    bool writable;
    // The same pages are mapped once more right behind it, as a ring's are.
    bool mirrored = false;
  };

  // `mapping` keeps the memory mapped. The region can be found while the result lives.
  static std::shared_ptr<HostRegion> Declare(Layout layout, std::shared_ptr<void> mapping);
  // Null if no region has the address.
  static std::shared_ptr<HostRegion> Find(const std::byte* address);

  HostRegion(Layout mapped, std::shared_ptr<void> owner)
      : layout(mapped), mapping(std::move(owner)), backed_bytes(mapped.size) {}
  ~HostRegion();
  HostRegion(const HostRegion&) = delete;
  HostRegion& operator=(const HostRegion&) = delete;

  const Layout layout;
  const std::shared_ptr<void> mapping;
  // How much of it lies before the end of its file.
  std::atomic<std::size_t> backed_bytes;

  // The device layer's record of what it has pinned, and the lock for that.
  std::mutex pins_mutex;
  std::shared_ptr<void> pins;
};

}  // namespace kvstore
