#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/config.h"
#include "base/patience.h"
#include "scheduler/roster.h"

namespace kvstore {

// The scheduler's logic, with no I/O and no clock: events and the time go in, effects come out.
// It starts the job, runs barriers, watches heartbeats, and tells everyone how the job ended.
class Coordinator {
 public:
  struct Effects {
    std::vector<std::pair<Peer, proto::Control>> messages;
    std::vector<std::string> warnings;
  };

  // `config` outlives the coordinator.
  Coordinator(const Config& config, std::uint64_t job_id, Instant now);

  // A status that is not OK says why the message was dropped.
  absl::Status OnMessage(Peer from, const proto::Control& message, Instant now);
  void OnLost(Peer peer, const std::string& reason, Instant now);
  void OnTick(Instant now);

  Effects TakeEffects() { return std::exchange(effects_, {}); }

  // Set once the job has ended; its status is OK if every worker left cleanly.
  const std::optional<Failure>& outcome() const { return outcome_; }
  // Whether every node has hung up since, or has had its time to.
  bool MayExit(Instant now) const;

 private:
  struct Barrier {
    struct Arrival {
      Peer peer;
      std::uint64_t request;
      std::string tag;
    };
    std::map<NodeId, Arrival> arrivals;
    Patience patience;
  };

  void OnHello(Peer from, const proto::Control& request, Instant now);
  void OnHeartbeat(Roster::Entry& node, const proto::Control& message, Instant now);
  absl::Status OnBarrier(const Roster::Entry& node, const proto::Control& request, Instant now);
  void OnGoodbye(Roster::Entry& node, const proto::Control& request, Instant now);

  void Start();
  void ReleaseCompleteBarriers();
  void CheckStartUp(Instant now);
  void CheckHeartbeats(Instant now);
  void CheckBarriers(Instant now);
  void Blame(const Roster::Entry& node, const std::string& what_happened, Instant now);
  void End(Failure outcome, Instant now);
  void Broadcast(const proto::Control& message);

  const Config& config_;
  std::uint64_t job_id_;
  Roster roster_;
  bool started_ = false;
  Patience start_up_;
  std::map<std::uint32_t, Barrier> barriers_;
  std::vector<int> departed_workers_;
  std::set<Peer> connected_;
  std::optional<Failure> outcome_;
  Instant exit_by_;
  Effects effects_;
};

}  // namespace kvstore
