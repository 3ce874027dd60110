#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "sim/world.h"

namespace kvstore::sim {

struct Settings {
  // Gets the plan, every message and fault, and the nodes' logs.
  std::ostream* trace = nullptr;
  // See Tuning.
  bool detect_duplicates = true;
};

struct Verdict {
  // The first promise that the store broke, or nothing.
  std::string violation;
  std::uint64_t fingerprint = 0;
  Counts counts;
  // In a survivable job, the longest that no worker got anywhere and no fault explained it.
  Duration longest_pause{};
};

// Runs one job, of real nodes on simulated hosts, under the faults that `seed` stands for. The same
// seed gives the same run. Takes over glog, so only one may run at a time.
Verdict Simulate(std::uint64_t seed, const Settings& settings = {});

}  // namespace kvstore::sim
