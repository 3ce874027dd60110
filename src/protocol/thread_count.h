#pragma once

#include "protocol/job_map.h"

// How many threads a node gives its lanes, and so how many lanes a new job gets. The scheduler and
// each node work it out from the same map.
namespace kvstore {

// What the node was told, or else its share of its cores. The workers of a host get as much as its
// servers, since every byte that one side sends the other receives. A reader counts as a worker.
int ThreadsWanted(const proto::JobMap& map, Role role, const proto::Node& node);

// Enough for the founder that wants the most threads, but no more than `most`.
int LanesFor(const proto::JobMap& map, int most);

}  // namespace kvstore
