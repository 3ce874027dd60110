#pragma once

#include <span>

#include "base/config.h"
#include "protocol/control.pb.h"

// The scheduler knows nodes, not lanes. These make one report of those of a node's lanes.
namespace kvstore {

// A server has adopted a map, or settled under it, only when all its lanes have.
proto::Heartbeat MergeMapAcks(std::span<const proto::Heartbeat> lanes);
proto::NodeStats MergeStats(std::span<const proto::NodeStats> lanes, Role role);

}  // namespace kvstore
