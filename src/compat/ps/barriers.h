#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/progress_timer.h"
#include "scheduler/effects.h"

namespace kvstore::pslite {

inline constexpr const char* kFinalizeTag = "Finalize";

// The scheduler's barriers. As in ps-lite, a node's Nth call for a group meets the others' Nth,
// whether it came from Start, Barrier or Finalize.
class Barriers {
 public:
  // The references outlive this.
  Barriers(const Config& config, SchedulerEffects& effects) : config_(config), effects_(effects) {}

  absl::Status Arrive(int id, Peer from, const proto::Control& request, Instant now);
  void NoteProgress(int id, Instant now);
  void NoteDeparture(int id) { departed_.insert(id); }
  // Fails for a barrier that cannot fill, or whose missing nodes have long done nothing.
  std::optional<Failure> Check(Instant now);

 private:
  struct Arrival {
    Peer peer;
    std::uint64_t request;
    std::string tag;
  };
  struct Open {
    std::set<int> missing;
    std::map<int, Arrival> arrivals;
    ProgressTimer timer;
  };

  std::string DescribeStall(const Open& barrier_request, Instant now) const;
  static std::string DescribeCall(const Open& barrier_request);

  const Config& config_;
  SchedulerEffects& effects_;
  // By group and epoch.
  std::map<std::pair<std::uint32_t, std::uint32_t>, Open> open_;
  // By group: the epoch after the last that has filled.
  std::map<std::uint32_t, std::uint32_t> next_epoch_;
  std::set<int> departed_;
};

}  // namespace kvstore::pslite
