#include "ndarray/stream_order.h"

#include <algorithm>

#include "device/watcher.h"

namespace kvstore {

void StreamOrder::WaitForOtherStreams(const Stream& user, Access access) {
  const std::lock_guard lock(mutex_);
  for (Use& use : uses_) {
    if (!use.Precedes(access) || use.end.stream() == user) continue;
    user.WaitFor(use.end);
    use.home_follows = user == home_;
  }
}

void StreamOrder::ListUnfinished(Access access, QueuedWork& work) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(work.homes, home_) == 0) {
    work.homes.push_back(home_);
    if (!home_.Idle()) work.Add(home_.Record());
  }
  for (const Use& use : uses_) {
    if (use.Precedes(access) && !use.end.Done()) work.Add(use.end);
  }
}

void StreamOrder::RecordUse(const Event& end, Access access, bool followed) {
  const std::lock_guard lock(mutex_);
  uses_.push_back({end, access, followed || end.stream() == home_});
  // Two threads may get here in another order than they recorded their events.
  const auto earlier = std::find_if(uses_.begin(), uses_.end() - 1, [&](const Use& use) {
    return use.end.stream() == end.stream() && use.access == access;
  });
  if (earlier != uses_.end() - 1)
    uses_.erase(earlier->end.Precedes(end) ? earlier : uses_.end() - 1);
}

void StreamOrder::KeepWhileUsed(const std::shared_ptr<void>& owner) {
  const std::lock_guard lock(mutex_);
  for (const Use& use : uses_) {
    if (borrowed_ || !use.home_follows) KeepUntil(use.end, owner);
  }
}

}  // namespace kvstore
