#pragma once

namespace kvstore {

// Tells whether some node is still awaited, when that is asked after each one's message. It looks
// first at the one that it found last, so all the questions together take about two passes. It
// needs no notice of changes: "none" always comes from a whole pass.
class Straggler {
 public:
  template <typename NodeSlots, typename Awaited>
  bool IsAmong(const NodeSlots& slots, const Awaited& awaited) {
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
