#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "protocol/job_map.h"

// Which servers hold each shard. Where there is room, the goal is a pure function of the servers'
// ranks and hosts, so a restarted scheduler pursues the same one, and a replacement gets what its
// predecessor had. A copy for which its server has no room goes to the next best, or is not made.
// Coordinator's parts call these pure functions on the scheduler's loop thread.
namespace kvstore {

// Places every shard at its goal, in a job whose servers hold nothing yet.
void DealShards(proto::JobMap& map, int num_shards, int declared_servers);

// What the servers have said of their memory. The default stands for shards that hold nothing.
struct Loads {
  // Adds a live server's report.
  void Add(const proto::JobMap& map, ServerId server, const proto::MemoryUse& use);

  struct Server {
    std::int64_t room = 0;
    // How far its charges exceed its capacity, as they can when it has been promoted.
    std::int64_t excess = 0;
  };
  struct Shard {
    std::int64_t copy = 0;
    // What the primary needs beyond that.
    std::int64_t waiting = 0;
  };
  // By id and by shard, as far as they have been reported.
  std::vector<Server> servers;
  std::vector<Shard> shards;
  bool has_tables = false;
};

struct Move {
  explicit operator bool() const { return changed; }

  bool changed = false;
  // Some shard is not where it would be with more room, so another report may allow a move.
  bool cramped = false;
  // The size of the copies that are missing for that reason.
  std::int64_t unplaced_bytes = 0;
};
// One step toward the goal: joining copies become whole ones, and others start to join. Every
// server must be in sync under `map`.
Move MoveShards(proto::JobMap& map, const Loads& loads = {});

// What `server` would hold if every server had room for its share.
std::int64_t ShareOf(const proto::JobMap& map, ServerId server, const Loads& loads);

struct Promotion {
  int promoted = 0;
  // Shards with no whole copy left. If there are any, the map is of no more use.
  std::vector<int> lost;
};

// Takes the `dead` servers out of the layout. The `settled` ones are in sync under `map`, so the
// joining copies of their shards are full.
Promotion DropServers(proto::JobMap& map, const std::set<ServerId>& dead,
                      const std::set<ServerId>& settled);

bool HoldsShards(const proto::JobMap& map, ServerId server);
// The fewest whole copies that a shard has.
int FewestCopies(const proto::JobMap& map);

}  // namespace kvstore
