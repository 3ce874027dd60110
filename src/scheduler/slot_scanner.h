#pragma once

namespace kvstore {

// Answers "is any node still awaited?", which the scheduler's parts ask after each node's message,
// on its loop thread. A scan starts at the slot that the last one found, so all scans together take
// about two passes. It needs no notice of changes, because "none" always comes from a whole pass.
class SlotScanner {
 public:
  template <typename NodeSlots, typename Awaited>
  bool Any(const NodeSlots& slots, const Awaited& awaited) {
    for (int left = slots.size(); left > 0; --left, ++index_) {
      if (index_ >= slots.size()) index_ = 0;
      if (awaited(slots[index_])) return true;
    }
    return false;
  }

 private:
  int index_ = 0;
};

}  // namespace kvstore
