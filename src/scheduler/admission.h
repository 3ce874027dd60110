#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "scheduler/layout.h"
#include "scheduler/node_table.h"

// Who may have which seat. Each refusal is a message for the node.

namespace kvstore {

// Whether the node has the scheduler's variables.
absl::Status CheckAgrees(const Config& config, const proto::Hello& hello);

absl::Status CheckRoomForReader(const Config& config, const NodeTable& nodes);

// Before the start. Surplus servers and readers fit: they wait for it.
absl::Status CheckMayWait(const Config& config, const NodeTable& nodes, const proto::Hello& hello);
bool CanStart(const Config& config, const NodeTable& nodes);
// "missing worker 1; joined: worker 0 (host a, pid 7), ...".
std::string DescribeMissing(const Config& config, const NodeTable& nodes);
// Fills the map's seats. Nodes that asked for no rank get the free ones, in the order that they
// came.
void AssignInitialSlots(const Config& config, NodeTable& nodes, proto::JobMap& map);

// After the start. Returns the rank for a new server or worker, or nothing while those who have it
// may yet turn out to be dead.
absl::StatusOr<std::optional<int>> FindRank(const proto::JobMap& map, const NodeTable& nodes,
                                            const NodeTable::Entry& newcomer);
// Refuses a new server that could not hold its share, unless it is as large as another: that one
// would do no better, and part of a share is then all the help there is.
absl::Status CheckLargeEnough(const proto::JobMap& map, const proto::Node& server, int rank,
                              const Loads& loads);
// For the next version of `map`.
void AssignSlot(NodeTable::Entry& entry, int rank, proto::JobMap& map);

}  // namespace kvstore
