#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "base/time.h"
#include "sim/dice.h"

namespace kvstore::sim {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

// How often each fault and each rare path has occurred.
using Counts = std::map<std::string, std::int64_t>;

// One run's virtual time, chance and findings. Only one thread runs at a time, so nothing locks.
class World {
 public:
  // `trace` may be null.
  World(std::uint64_t seed, std::ostream* trace) : dice_(seed), trace_(trace) {}

  Instant now() const { return now_; }
  Duration age() const { return now_ - kBirth; }
  Dice& dice() { return dice_; }

  // Events of one instant run in the order that they were made.
  void At(Instant when, std::function<void()> event);
  void After(Duration delay, std::function<void()> event) { At(now_ + delay, std::move(event)); }
  // Returns false if there is none.
  bool RunNextEvent();

  // Whose code runs, for the trace.
  void SetActor(std::string_view label) { actor_ = label; }
  bool tracing() const { return trace_ != nullptr; }
  void Trace(std::string_view text);

  // Two runs with one fingerprint have had the same events and the same tensor traffic.
  void Fingerprint(std::string_view bytes);
  std::uint64_t fingerprint() const { return fingerprint_; }

  void Count(const std::string& what) { ++counts_[what]; }
  const Counts& counts() const { return counts_; }

  // The store has broken a promise. The first is kept.
  void Violate(const std::string& promise);
  const std::string& violation() const { return violation_; }

 private:
  // A default Instant stands for "long ago" in the nodes.
  static constexpr Instant kBirth = Instant(std::chrono::hours(1));

  struct Event {
    Instant when;
    std::uint64_t order;
    std::function<void()> run;
  };
  static bool Later(const Event& a, const Event& b);
  void Mix(std::uint64_t word) { fingerprint_ = Dice(fingerprint_ ^ word).Bits(); }

  Dice dice_;
  std::ostream* trace_;
  Instant now_ = kBirth;
  // A heap.
  std::vector<Event> events_;
  std::uint64_t next_order_ = 0;
  std::string_view actor_;
  std::uint64_t fingerprint_ = 0;
  Counts counts_;
  std::string violation_;
};

}  // namespace kvstore::sim
