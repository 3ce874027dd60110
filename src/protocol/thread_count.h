#pragma once

#include "protocol/job_map.h"

// Decides how many threads a node gives its lanes, and so how many lanes a new job gets. The
// scheduler and each node compute it from the same map, as they start. Any thread may call these.
namespace kvstore {

// Returns the node's configured threads, or else its share of the cores. A host's workers get as
// many as its servers, since one side receives every byte that the other sends. A reader counts as
// a worker.
int ThreadsWanted(const proto::JobMap& map, Role role, const proto::Node& node);

// Returns enough lanes for the initial node that wants the most threads, but no more than `most`.
int LanesFor(const proto::JobMap& map, int most);

}  // namespace kvstore
