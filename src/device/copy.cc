#include "device/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>

#include "base/memory.h"
#include "device/driver.h"
#include "device/launch_list.h"
#include "device/per_gpu.h"
#include "device/pinned_memory.h"
#include "device/watcher.h"

namespace kvstore {
namespace {

constexpr std::size_t kRelayPieceBytes = std::size_t{512} << 10;

// Carries one GPU's bytes through host memory to GPUs that are not its peers. Events alone order
// the slots' reuse, so the caller does not wait, and one piece goes up while the next comes down.
class Relay {
 public:
  void Copy(const Stream& stream, Address to, Address from, std::size_t size) {
    const bool sends = stream.device == from.device;
    const Stream far = Stream::Of(sends ? to.device : from.device, Stream::Purpose::kRelay);
    const Stream& down = sends ? stream : far;
    const Stream& up = sends ? far : stream;
    const std::lock_guard lock(mutex_);
    far.WaitFor(stream.Record());
    for (std::size_t offset = 0; offset < size; offset += kRelayPieceBytes) {
      const std::size_t piece = std::min(kRelayPieceBytes, size - offset);
      Slot& slot = NextSlot(from.device);
      const Address host = {cpu(), slot.memory.data};
      if (slot.emptied) down.WaitFor(*slot.emptied);
      TheDriver().Copy(down, host, from + offset, piece);
      up.WaitFor(down.Record());
      TheDriver().Copy(up, to + offset, host, piece);
      slot.emptied = up.Record();
    }
    stream.WaitFor(far.Record());
  }

 private:
  struct Slot {
    Buffer memory;
    std::optional<Event> emptied;
  };

  Slot& NextSlot(Device user) {
    Slot& slot = slots_[next_++ % slots_.size()];
    if (!PinnedStart(user, {slot.memory.data, slot.memory.size}).empty()) return slot;
    // The slot is new, or its buffer is unpinned because the pool was full, so take another.
    const Buffer earlier = std::exchange(slot.memory, StagingPool().Take(kRelayPieceBytes));
    if (slot.emptied) KeepUntil(*slot.emptied, earlier.owner);
    PinnedStart(user, {slot.memory.data, slot.memory.size});
    return slot;
  }

  std::mutex mutex_;
  std::array<Slot, 2> slots_;
  std::size_t next_ = 0;
};

// How one GPU reaches each of the others: directly as a peer, or through the relay.
struct Routes {
  PerGpu<bool> is_peer;
  Relay relay;
};

void CopyBetweenGpus(const Stream& stream, Address to, Address from, std::size_t size) {
  static auto* all = new PerGpu<std::unique_ptr<Routes>>;
  Routes& routes = *all->Get(from.device, [] { return std::make_unique<Routes>(); });
  const auto try_peers = [&] { return TheDriver().MakePeers(from.device, to.device); };
  if (routes.is_peer.Get(to.device, try_peers)) return TheDriver().Copy(stream, to, from, size);
  routes.relay.Copy(stream, to, from, size);
}

}  // namespace

void CopyBytes(const Stream& stream, Address to, Address from, std::size_t size) {
  if (size == 0) return;
  if (!stream.on_gpu()) {
    std::memmove(to.data, from.data, size);
  } else if (to.device == from.device) {
    LaunchList* list = LaunchList::Of(stream);
    list != nullptr ? list->Add({to, from, size}) : TheDriver().Copy(stream, to, from, size);
  } else if (to.device.is_gpu() && from.device.is_gpu()) {
    stream.SubmitCollected();
    CopyBetweenGpus(stream, to, from, size);
  } else {
    // The driver would wait for the earlier work too, but with no deadline.
    stream.Synchronize();
    TheDriver().Copy(stream, to, from, size);
    stream.Synchronize();
  }
}

}  // namespace kvstore
