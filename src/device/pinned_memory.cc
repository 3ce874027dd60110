#include "device/pinned_memory.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/host_region.h"
#include "base/status.h"
#include "device/driver.h"
#include "glog/logging.h"

namespace kvstore {
namespace {

// Pinning takes 0.12 s a GB, so this is about a millisecond's work.
constexpr std::size_t kPinnedAtOnce = std::size_t{8} << 20;
// Whole arrays of rows and unsplit keys must leave room for every other key's blocks.
constexpr std::size_t kLargeBuffer = std::size_t{1} << 20;
constexpr std::size_t kKeptForBlocks = kMostStagingBytes / 4;

// Unpins on a thread of its own. Unpinning waits for every running kernel, which would stall a
// transfer or a failover.
class Unpinner {
 public:
  static Unpinner& Get() {
    static auto* unpinner = new Unpinner;
    return *unpinner;
  }

  // Keeps `mapping` until the ranges are unpinned: the driver must not see their addresses reused.
  void UnpinLater(Device user, std::vector<std::byte*> ranges, std::shared_ptr<void> mapping) {
    const auto unpin = [this, user, ranges = std::move(ranges), mapping = std::move(mapping)] {
      for (std::byte* range : ranges) {
        const std::lock_guard lock(in_driver_);
        if (!exiting_) TheDriver().Unpin(user, range);
      }
    };
    if (!Catching([&] { std::thread(unpin).detach(); }).ok()) unpin();
  }

 private:
  // At exit, waits for a running Unpin, since no thread may be in CUDA while that shuts down. The
  // wait is bounded, as a kernel may never end, and a forked child skips it.
  Unpinner() {
    std::atexit([] {
      Unpinner& self = Get();
      self.exiting_ = true;
      for (int ms = 0; ms < 1000 && getpid() == self.process_; ++ms) {
        if (std::unique_lock(self.in_driver_, std::try_to_lock)) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  }

  const pid_t process_ = getpid();
  std::mutex in_driver_;
  std::atomic<bool> exiting_ = false;
};

// The ranges of one region for which pinning has been tried, by offset.
class Pins {
 public:
  struct Range {
    std::size_t end;
    bool pinned;
  };

  Pins(Device user, const HostRegion& region)
      : user_(user), layout_(region.layout), mapping_(region.mapping) {}
  ~Pins() {
    std::vector<std::byte*> pinned;
    for (const auto& [begin, range] : ranges_) {
      if (range.pinned) pinned.push_back(layout_.begin + begin);
    }
    if (!pinned.empty()) unpinner_.UnpinLater(user_, std::move(pinned), std::move(mapping_));
  }
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  // A peer's arena is pinned a part at a time, since much of it is never sent here. The part at its
  // file's end is cut short, and the rest is pinned by itself once the file has grown.
  Range Around(std::size_t offset, std::size_t backed_bytes) {
    const std::size_t step = layout_.writable ? layout_.size : kPinnedAtOnce;
    std::size_t begin = offset - offset % step;
    const std::size_t end = std::min(begin + step, backed_bytes);
    if (const auto after = ranges_.upper_bound(offset); after != ranges_.begin()) {
      const Range before = std::prev(after)->second;
      if (offset < before.end) return before;
      begin = std::max(begin, before.end);
    }
    const absl::Status pinned =
        TheDriver().Pin(user_, {layout_.begin + begin, end - begin}, layout_.writable);
    LOG_IF(WARNING, !pinned.ok() && !warned_.test_and_set())
        << "cannot pin host memory (" << pinned.message()
        << "), so copies to and from GPUs will be slower. Raise ulimit -l, or free some memory.";
    return ranges_[begin] = {end, pinned.ok()};
  }

 private:
  static inline std::atomic_flag warned_;

  const Device user_;
  const HostRegion::Layout layout_;
  std::shared_ptr<void> mapping_;
  // Created after CUDA has started, so that its exit handler runs before CUDA's.
  Unpinner& unpinner_ = Unpinner::Get();
  std::map<std::size_t, Range> ranges_;
};

// Slabs of an arena that hold nothing but staging buffers. A user's array must never lie in pinned
// pages: after a withdrawal, the user's own copy to a GPU would read stale bytes.
class StagingSlabs final : public MemorySource {
 public:
  explicit StagingSlabs(std::shared_ptr<SharedArena> arena) : arena_(std::move(arena)) {}

  // Allocates whole pages, so that withdrawing one buffer affects no other.
  std::byte* Allocate(std::size_t size) override {
    size = RoundUp(size, getpagesize());
    const std::lock_guard lock(mutex_);
    if (size > rest_.size()) {
      const std::size_t bytes = std::max(size, kPinnedAtOnce);
      const std::size_t limit = kMostStagingBytes - (size > kLargeBuffer ? kKeptForBlocks : 0);
      std::byte* slab = total_ + bytes <= limit ? arena_->Allocate(bytes) : nullptr;
      if (slab == nullptr) {
        LOG_IF(WARNING, !std::exchange(warned_, true))
            << "there is no more pinned memory for a buffer of " << size
            << " bytes, so some copies to and from GPUs will be slower. Move fewer rows or smaller "
               "unsplit keys at a time.";
        return nullptr;
      }
      total_ += bytes;
      slabs_.push_back(HostRegion::Declare({slab, bytes, /*writable=*/true}, arena_));
      if (bytes == size) return slab;
      rest_ = {slab, bytes};
    }
    return std::exchange(rest_, rest_.subspan(size)).data();
  }

  // A GPU would go on writing the pages that have been withdrawn, which only the peer still sees.
  bool CanReuse(const Buffer& used) const override { return !arena_->IsWithdrawn(used); }

 private:
  const std::shared_ptr<SharedArena> arena_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<HostRegion>> slabs_;
  std::span<std::byte> rest_;
  std::size_t total_ = 0;
  bool warned_ = false;
};

BufferPool PoolIn(std::shared_ptr<SharedArena> arena) {
  return BufferPool(arena ? std::make_shared<StagingSlabs>(std::move(arena)) : nullptr);
}

}  // namespace

BufferPool StagingPool(std::shared_ptr<SharedArena> arena) {
  if (arena) return PoolIn(std::move(arena));
  static auto* of_process = new BufferPool(PoolIn(SharedArena::Make()));
  return *of_process;
}

std::span<std::byte> PinnedStart(Device user, std::span<std::byte> bytes) {
  const std::shared_ptr<HostRegion> region = HostRegion::Find(bytes.data());
  if (!region) return {};
  const HostRegion::Layout& layout = region->layout;
  const std::size_t offset = (bytes.data() - layout.begin) % layout.size;
  const std::lock_guard lock(region->pins_mutex);
  if (!region->pins) region->pins = std::make_shared<Pins>(user, *region);
  const Pins::Range range =
      static_cast<Pins*>(region->pins.get())->Around(offset, region->backed_bytes);
  if (!range.pinned) return {};
  return {layout.begin + offset, std::min(bytes.size(), range.end - offset)};
}

}  // namespace kvstore
