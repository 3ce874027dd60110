#pragma once

#include <string>

#include "scheduler/rebalancer.h"

// Decides which nodes may join the job, and in which slots. A refusal's message is sent to the
// node. Coordinators and Recovery call these functions on the scheduler's loop thread.
namespace kvstore {

// Checks that the node's DMLC_* and KVSTORE_* variables agree with the scheduler's.
absl::Status CheckAgrees(const Config& config, const proto::Hello& hello);

absl::Status CheckRoomForReader(const Config& config, const NodeTable& nodes);

// Checks a hello that comes before the start. Surplus servers and readers may wait for it too.
absl::Status CheckMayWait(const NodeTable& nodes, const proto::Hello& hello);
bool CanStart(const NodeTable& nodes);
// "missing worker 1; joined: worker 0 (host a, pid 7), ...".
std::string DescribeMissing(const NodeTable& nodes);
// Fills the map's slots. Nodes that asked for no rank get the free ones, in the order that they
// came.
void AssignInitialSlots(NodeTable& nodes, proto::JobMap& map);

// Gives slots in a running job to the new nodes that can have one, and refuses those that never
// can. Returns whether the map has changed.
bool AdmitNewcomers(JobState& job, Rebalancer& rebalancer, bool admits_workers, Instant now);
// The slot counts as filled from the next version of `map` on.
void AssignSlot(NodeTable::Entry& entry, int rank, proto::JobMap& map);

}  // namespace kvstore
