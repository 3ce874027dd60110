#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "base/progress_timer.h"
#include "compat/ps/barriers.h"
#include "scheduler/effects.h"
#include "scheduler/node_table.h"

namespace kvstore::pslite {

// The scheduler's logic for a ps-lite job, with no I/O and no clock. It talks to Members, as a
// store's Coordinator does, but each node has state that nobody else has. So there is no failover,
// no replacement and no recovery: any death ends the job.
class Director {
 public:
  // `config` outlives this. The scheduler's own program joins as a server, with `own_incarnation`.
  Director(const Config& config, std::uint64_t job_id, proto::Pass pass,
           std::uint64_t own_incarnation, Instant now);

  // A status that is not OK says why the message was dropped.
  absl::Status OnMessage(Peer from, const proto::Control& message, Instant now);
  void OnLost(Peer peer, const std::string& reason, Instant now);
  void OnTick(Instant now);

  SchedulerEffects TakeEffects() { return std::exchange(effects_, {}); }

  // Set once the job has ended; its status is OK if every node has called Finalize.
  const std::optional<Failure>& outcome() const { return outcome_; }
  bool MayExit(Instant now) const;

 private:
  using Entry = NodeTable::Entry;

  void OnHello(Peer from, proto::Control request, Instant now);
  absl::Status CheckHello(const proto::Hello& hello);
  bool HasLeft(const proto::Node& process) const;
  void Refuse(Peer peer, std::uint64_t request, const absl::Status& why);
  void Start();
  void Welcome(Entry& node);
  void OnGoodbye(const Entry& node, Instant now);

  void CheckStartUp(Instant now);
  void CheckEnding(Instant now);
  void CheckNodes(Instant now);
  std::optional<std::string> Diagnose(const Entry& node, Instant now) const;
  void End(Failure outcome, Instant now);
  void Broadcast(const proto::Control& message);
  proto::NodeSlot& SlotOf(const Entry& node);
  bool running() const { return map_.has_version(); }

  const Config& config_;
  const proto::Pass pass_;
  const std::uint64_t own_incarnation_;
  SchedulerEffects effects_;
  NodeTable nodes_;
  Barriers barriers_{config_, effects_};
  proto::JobMap map_;
  int present_ = 0;
  // Some have left since the map last went out.
  bool stale_ = false;
  // For nodes that are to join, and for those that stay after the last worker.
  ProgressTimer timer_;
  std::optional<Failure> outcome_;
  Instant exit_by_;
};

}  // namespace kvstore::pslite
