#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>

#include "absl/status/status.h"

namespace kvstore {

// The host memory that the test device has pinned, by the rules of cudaHostRegister as they were
// found on an H100. Thread-safe.
//
// - A read-only mapping must be pinned as read-only, and cannot be written.
// - A range must lie within its file, and share no address and no page with another.
// - A copy that starts in a range must end in it, even if the next is pinned too.
// - DMA keeps to the pages that were pinned, whatever is mapped at their addresses later.
class PinnedPages {
 public:
  absl::Status Pin(std::span<std::byte> memory, bool writable);
  void Unpin(std::byte* memory);
  // Where DMA finds the bytes, or null if they are not pinned. Throws Error if it cannot.
  std::byte* Reach(std::span<std::byte> bytes, bool writes);

 private:
  struct Range {
    std::size_t size;
    bool writable;
    std::uint64_t file;
    std::uint64_t offset;
    // A second mapping of its pages.
    std::byte* pages;
  };

  std::mutex mutex_;
  std::map<std::byte*, Range> ranges_;
};

}  // namespace kvstore
