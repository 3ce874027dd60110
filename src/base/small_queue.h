#pragma once

#include <cstddef>
#include <utility>

#include "absl/container/inlined_vector.h"

namespace kvstore {

// A FIFO queue that stores its first item inline. The worker keeps one for each key, where a
// std::deque would cost every call two more cache misses. Not thread-safe.
template <typename T>
class SmallQueue {
 public:
  bool empty() const { return items_.empty(); }
  std::size_t size() const { return items_.size() - popped_; }
  T& operator[](std::size_t i) { return items_[popped_ + i]; }
  T& front() { return items_[popped_]; }
  auto begin() const { return items_.begin() + popped_; }
  auto end() const { return items_.end(); }

  void push_back(T item) { items_.push_back(std::move(item)); }
  void pop_front() {
    [[maybe_unused]] const T dropped = std::move(items_[popped_++]);
    if (2 * popped_ < items_.size()) return;
    items_.erase(items_.begin(), items_.begin() + std::exchange(popped_, 0));
  }

 private:
  absl::InlinedVector<T, 1> items_;
  std::size_t popped_ = 0;
};

}  // namespace kvstore
