#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "scheduler/barriers.h"
#include "scheduler/layout.h"
#include "scheduler/map_publisher.h"

namespace kvstore {

// Moves shards toward the layout's goal, one map at a time, after a server has died, joined or been
// told to drain, and logs how long promotion, rebuilding and balancing take. Coordinator, Failover
// and AdmitNewcomers call it on the scheduler's loop thread.
class Rebalancer {
 public:
  Rebalancer(JobState& job, MapPublisher& maps, const Barriers& barriers)
      : job_(job), maps_(maps), barriers_(barriers) {}

  void NoteServersChanged(Instant now);
  // To be called just before dead servers leave the map, and NoteFailover just after.
  void RememberLoads() { loads_at_loss_ = WithReports(std::move(loads_at_loss_)); }
  void NoteFailover(int promoted_shards, Instant now);
  // To be called after barriers have been released, since one of them may have begun a Load.
  void WatchForLoad() { sizes_are_stale_ |= barriers_.LoadIsUnfinished(); }

  // These three publish the map if they change it, and return whether the caller must reconcile.
  // Step takes the next step of a move, provided that every server is in sync under the map.
  bool Step(Instant now);
  // Retries a move that lacked room or was held up by a Load, since either can end with no new map.
  bool Retry(Instant now);
  bool StartDrain(Peer from, const proto::Control& request, Instant now);
  // Answers the drain requests whose servers have left, or have to stay.
  void AnswerDrains();

  Loads KnownLoads() const { return WithReports(loads_at_loss_); }
  // The size of the copies that are missing for want of room.
  std::int64_t unplaced_bytes() const { return last_move_.unplaced_bytes; }

 private:
  struct Drain {
    Peer peer;
    std::uint64_t request;
    ServerId server;
  };
  struct Promoting {
    // The first map without the dead servers.
    std::uint64_t map_number;
    int shards;
    Instant since;
  };

  // Adds the servers' latest memory reports.
  Loads WithReports(Loads loads) const;
  void LogPromotion(Instant now);
  void LogMove(Instant now);

  JobState& job_;
  MapPublisher& maps_;
  const Barriers& barriers_;
  proto::JobMap& map_ = job_.map;
  // The servers have changed since the shards last reached their places.
  bool moving_ = false;
  // A Load has run since the servers last acknowledged a map, and with it their shards' sizes.
  bool sizes_are_stale_ = false;
  Move last_move_;
  Instant next_move_retry_;
  // The loads when servers last died, since nobody reports their shards for a moment afterwards.
  Loads loads_at_loss_;
  std::vector<Drain> drains_;
  SlotScanner servers_;
  // These are set from the start of each stage until its end has been logged.
  std::optional<Promoting> promoting_;
  std::optional<Instant> rebuilding_since_;
  std::optional<Instant> balancing_since_;
};

}  // namespace kvstore
