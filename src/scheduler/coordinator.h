#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/config.h"
#include "base/progress_timer.h"
#include "scheduler/barriers.h"
#include "scheduler/effects.h"
#include "scheduler/layout.h"
#include "scheduler/node_table.h"
#include "scheduler/recovery.h"
#include "scheduler/repair_log.h"
#include "scheduler/straggler.h"
#include "scheduler/unreachable_reports.h"

namespace kvstore {

// The scheduler's logic, with no I/O and no clock: events and the time go in, effects come out. It
// starts or recovers the job, watches the nodes, numbers the maps, and tells everyone how the job
// ended.
class Coordinator {
 public:
  // A node whose connection has merely broken dials again at once.
  static constexpr Duration kTimeToRedial = std::chrono::milliseconds(150);

  // `config` outlives the coordinator. `job_id` and `pass` are for a new job; `term` should be
  // above those of earlier schedulers.
  Coordinator(const Config& config, std::uint64_t job_id, std::uint64_t term, Instant now,
              proto::Pass pass = {});

  // A status that is not OK says why the message was dropped.
  absl::Status OnMessage(Peer from, const proto::Control& message, Instant now);
  void OnLost(Peer peer, const std::string& reason, Instant now);
  // To be called periodically, and at next_deadline().
  void OnTick(Instant now);
  Instant next_deadline() const { return next_deadline_; }

  SchedulerEffects TakeEffects() { return std::exchange(effects_, {}); }

  // For the Monitor. The map is empty until the job runs.
  const NodeTable& nodes() const { return nodes_; }
  const proto::JobMap& map() const { return map_; }
  const Barriers& barriers() const { return barriers_; }
  bool running() const { return map_.has_version(); }
  // The size of the copies that are missing for want of room.
  std::int64_t unplaced_bytes() const { return last_move_.unplaced_bytes; }
  bool recovering() const { return recovery_.has_value(); }

  // Set once the job has ended; its status is OK if the workers left cleanly.
  const std::optional<Failure>& outcome() const { return outcome_; }
  // Whether every node has hung up since, or has had its time to.
  bool MayExit(Instant now) const;

 private:
  using Entry = NodeTable::Entry;

  struct Death {
    Role role;
    int slot;
    // "is gone (...)", and what to do about it.
    std::string what_happened;
    std::string remedy;
    Duration detection{};
  };
  struct Drain {
    Peer peer;
    std::uint64_t request;
    ServerId server;
  };

  // Coming and going: coordinator.cc.
  void OnHello(Peer from, const proto::Control& request, Instant now);
  absl::Status CheckHello(const proto::Hello& hello, Instant now);
  void Refuse(const Entry& entry, const absl::Status& why);
  void Start(Instant now);
  void ContinueRecovery(Instant now);
  bool StartNewJobInstead(Instant now);
  void AbandonRecovery();
  void Recover(Instant now);
  void AdmitNewcomers(Instant now);
  void WelcomeAll();
  void OnHeartbeat(Entry& node, Peer from, const proto::Heartbeat& heartbeat, Instant now);
  void OnGoodbye(const Entry& node, Peer from, const proto::Control& request, Instant now);
  void CheckStartUp(Instant now);

  // Deaths and moves: failover.cc.
  void CheckNodes(Instant now);
  bool IsIsolated(Instant now);
  std::optional<Death> Diagnose(const Entry& node, Instant now);
  void ResolveUnreachable(Instant now);
  bool WorkersHaveClosed() const;
  void HandleDeaths(const std::vector<Death>& deaths, Instant now);
  void HandleWorkerDeath(const Death& death, Instant now);
  void HandleServerDeaths(const std::vector<Death>& deaths, Instant now);
  void CheckVacancies(Instant now);
  std::set<ServerId> SettledServers() const;
  // Adds the servers' latest reports.
  Loads WithReports(Loads loads) const;
  void MoveOn(Instant now);
  // For a move that lacked room or was held up by a Load, since either can end with no new map.
  void RetryMove(Instant now);
  void OnDrain(Peer from, const proto::Control& request, Instant now);
  void AnswerDrains();

  // Draws the consequences of a change: a new map if it is `changed`, welcomes, meetings, the end.
  void Settle(bool changed, Instant now);
  void ReleaseBarriers(Instant now);
  // Counting those whose replacements the job waits for.
  bool HasWorkers();
  void Publish(Instant now);
  // Whether deaths and newcomers must wait, because a map has just gone out. A tick follows.
  bool Gathers(Instant now);
  void End(Failure outcome, Instant now);
  void Broadcast(const proto::Control& message);

  const Config& config_;
  const std::uint64_t job_id_;
  std::uint64_t term_;
  proto::Pass pass_;
  SchedulerEffects effects_;
  NodeTable nodes_;
  // Differs from what is published only by workers that have left, which their servers know.
  proto::JobMap map_;
  // A server does not know of one of those.
  bool stale_ = false;
  // Has the published map.
  Envelope::Shared welcome_;
  Instant gather_until_;
  UnreachableReports unreachable_;
  Barriers barriers_{map_, effects_};
  RepairLog repair_log_{map_, effects_};
  std::optional<Recovery> recovery_;
  // Recovery did not wait for a worker that had told a server goodbye. It may still wait for
  // another's answer, and must then hear that the job is over.
  bool may_be_closing_ = false;
  // The servers have changed since the shards last reached their places.
  bool moving_ = false;
  // A Load has run since the servers last acknowledged a map, and with it their shards' sizes.
  bool sizes_are_stale_ = false;
  Move last_move_;
  Instant next_move_retry_;
  // As they were when servers last died, since nobody reports their shards for a moment after.
  Loads loads_at_loss_;
  std::vector<Drain> drains_;
  Straggler unsettled_server_;
  Straggler remaining_worker_;

  ProgressTimer start_up_;
  // Since any node was heard.
  ProgressTimer isolation_;
  // Since each dead worker that the job waits for died.
  std::map<int, ProgressTimer> vacancies_;
  Instant next_deadline_ = Instant::max();
  std::optional<Failure> outcome_;
  Instant exit_by_;
};

}  // namespace kvstore
