#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/memory.h"
#include "base/progress_timer.h"
#include "node/rule_cache.h"
#include "node/stall_sampler.h"
#include "protocol/job_map.h"
#include "server/block_charge.h"
#include "server/participation.h"
#include "server/sessions.h"

namespace kvstore {

// Whether a payload may lie in a van's buffer. Larger ones were received into the server's own
// memory.
inline bool MayBeBorrowed(std::size_t bytes) { return bytes > 0 && bytes <= KeySpec::kBlockBytes; }

// The output of a ShardStore, which ServerLane carries out.
struct ShardEffects {
  std::vector<Outgoing> to_sessions;
  std::vector<Outgoing> to_servers;
  std::vector<std::string> warnings;
  // The first reason to end the job.
  std::optional<Failure> failure;
  // The scheduler should hear ShardStore::map_ack() soon.
  bool map_ack_changed = false;
};

// The state that the parts of one ShardStore share, on the lane's thread.
struct ShardContext {
  ShardContext(const Config& job_config, ServerId id, int own_lane,
               std::shared_ptr<const JobMap> first_map, const Registry& registry, BufferPool memory,
               Timeline* spans, std::shared_ptr<MemoryAccount> account)
      : config(job_config),
        self(id),
        lane(own_lane),
        map(std::move(first_map)),
        rules(registry),
        pool(std::move(memory)),
        charges(std::move(account), map->num_shards()),
        timeline(spans) {
    participation.SetMap(*map);
  }

  int num_workers() const { return map->proto().workers_size(); }
  bool Leads(KeyId key, std::uint32_t block) const { return map->PrimaryOf(key, block) == self; }
  bool HasRounds(const KeySpec& key) const { return map->synchronous() || IsScratch(key.id()); }
  bool BoundsStaleness(const KeySpec& key) const {
    return map->bounds_staleness() && !IsScratch(key.id());
  }

  proto::Room Room(std::int64_t needed = 0) const {
    proto::Room room;
    room.set_server(self);
    room.set_room(charges.account().room());
    room.set_needed(needed);
    return room;
  }

  // Lets a request wait without holding the van's memory or its sender's credit.
  void Park(Request& request) {
    if (request.credit == 0) return;
    if (request.payload.size == 0) request.payload = {};
    if (MayBeBorrowed(request.payload.size)) request.payload = pool.CopyOf(request.payload);
    sessions.GiveCredit(request.session, std::exchange(request.credit, 0));
  }

  void Fail(Failure failure) {
    if (!effects.failure) effects.failure = std::move(failure);
  }
  void FailHere(absl::Status status) {
    Fail({std::move(status), NodeId{Role::kServer, map->server(self).rank()}});
  }

  // Warns of a long wait, and in the end fails the job. `describe(time waited)` gives a Stall.
  template <typename Describer>
  void CheckStall(ProgressTimer& timer, Instant now, const Describer& describe) {
    const auto stall = [&] { return describe(FormatSeconds(timer.waited(now))); };
    stalls.Offer(timer.waited(now), stall);
    const ProgressTimer::Action action =
        timer.Check(now, config.timeout, ProgressTimer::kQuietInTraining);
    if (action == ProgressTimer::Action::kKeepWaiting) return;
    const auto [what, missing, message] = stall();
    const int culprit = missing.front();
    // The scheduler keeps the deadline for a dead worker's replacement, and says so.
    if (!IsLive(map->worker(culprit))) return timer.NoteProgress(now);
    if (action == ProgressTimer::Action::kWarn) {
      effects.warnings.push_back(message);
    } else {
      Fail({absl::DeadlineExceededError(message), NodeId{Role::kWorker, culprit}});
    }
  }

  // A late worker stalls all its keys at once, so their warnings are folded into one.
  template <typename Checks>
  void WithOneWarning(const Checks& check_keys) {
    const std::size_t earlier = effects.warnings.size();
    check_keys();
    if (const std::size_t stalled = effects.warnings.size() - earlier; stalled > 1) {
      effects.warnings.resize(earlier + 1);
      absl::StrAppendFormat(&effects.warnings.back(), " %d more keys wait too.", stalled - 1);
    }
  }

  const Config& config;
  const ServerId self;
  const int lane;
  std::shared_ptr<const JobMap> map;
  RuleCache rules;
  BufferPool pool;
  ShardCharges charges;
  Participation participation;
  StallSampler stalls;
  // See proto::NodeStats.
  std::uint64_t rounds = 0;
  std::uint64_t updates = 0;
  // May be null. It is the only clock that this logic reads, and decides nothing.
  Timeline* const timeline;
  ShardEffects effects;
  Sessions sessions{pool, effects.to_sessions, timeline, config.tuning};
};

}  // namespace kvstore
