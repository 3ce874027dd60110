#pragma once

#include <span>

#include "base/config.h"
#include "protocol/control.pb.h"

// The scheduler knows nodes, not lanes, so these merge the reports of a node's lanes into one.
// SchedulerClient calls them on its thread, for its heartbeats.
namespace kvstore {

// A server has adopted a map, or is in sync under it, only when that is true of all its lanes.
proto::Heartbeat MergeMapAcks(std::span<const proto::Heartbeat> lanes);
proto::NodeStats MergeStats(std::span<const proto::NodeStats> lanes, Role role);

}  // namespace kvstore
