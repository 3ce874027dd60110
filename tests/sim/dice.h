#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <vector>

#include "base/time.h"

namespace kvstore::sim {

// SplitMix64. The standard distributions differ between libraries, and a seed must not.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : state_(seed) {}

  std::uint64_t Bits() {
    std::uint64_t x = state_ += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  // Both ends are included.
  int Between(int low, int high) { return low + static_cast<int>(Bits() % (high - low + 1)); }
  // Never if `n` is 0.
  bool OneIn(int n) { return n > 0 && Bits() % n == 0; }

  Duration Between(Duration low, Duration high) {
    return low + Duration(Bits() % ((high - low).count() + 1));
  }
  // Any of ten octaves is as likely as the next.
  Duration UpTo(Duration most) {
    const Duration top = most / (1 << Between(0, 9));
    return Between(top / 2, top);
  }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return std::data(choices)[Bits() % choices.size()];
  }
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Bits() % choices.size()];
  }

 private:
  std::uint64_t state_;
};

}  // namespace kvstore::sim
