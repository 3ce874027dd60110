#pragma once

#include <set>
#include <vector>

#include "protocol/job_map.h"

// Which servers hold each shard. The goal is a pure function of the servers' ranks and hosts, so a
// restarted scheduler pursues the same one, and a replacement gets what its predecessor had.

namespace kvstore {

// For a job whose servers hold nothing yet.
void DealShards(proto::JobMap& map, int num_shards, int declared_servers);

// One step toward the goal: joining copies become whole ones, and others start to join. Every
// server must have settled under `map`. Returns whether anything changed.
bool MoveShards(proto::JobMap& map);

struct Promotion {
  int promoted = 0;
  // Shards with no whole copy left. If there are any, the map is of no more use.
  std::vector<int> lost;
};

// Takes the `dead` out of the layout. The `settled` have filled their shards' joining copies.
Promotion DropServers(proto::JobMap& map, const std::set<ServerId>& dead,
                      const std::set<ServerId>& settled);

bool HoldsShards(const proto::JobMap& map, ServerId server);
// The fewest whole copies that a shard has.
int FewestCopies(const proto::JobMap& map);

}  // namespace kvstore
