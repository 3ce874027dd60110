#include "ndarray/work.h"

#include <algorithm>

#include "base/status.h"
#include "ndarray/stream_order.h"

namespace kvstore {

Work::~Work() {
  // This fails only if the GPU has, which its next call reports.
  if (!usages_.empty()) Catching([&] { End(); }).IgnoreError();
}

Address Work::Use(const NDArray& array, Access access) {
  const Address address = {array.device(), ArrayAccess::Acquire(array, access)};
  if (!array.device().is_gpu() || array.size() == 0) return address;
  StreamOrder& order = ArrayAccess::Streams(array);
  order.WaitForOtherStreams(stream_, access);
  if (!order.MustRecordUse(stream_)) return address;
  if (order.home() != stream_ && std::ranges::count(followed_, order.home()) == 0)
    stream_.WaitFor(followed_.emplace_back(order.home()).Record());
  usages_.push_back({ArrayAccess::Bytes(array).owner, &order, access});
  return address;
}

Event Work::End() {
  Event end = stream_.Record();
  for (const Usage& usage : usages_) {
    if (followed_at_once_ && usage.order->home() != stream_) usage.order->home().WaitFor(end);
    usage.order->RecordUse(end, usage.access, followed_at_once_);
  }
  usages_.clear();
  return end;
}

}  // namespace kvstore
