#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "scheduler/layout.h"
#include "scheduler/roster.h"

// Who may have which seat. Each refusal is a message for the node.

namespace kvstore {

// Whether the node has the scheduler's variables.
absl::Status CheckAgrees(const Config& config, const proto::Hello& hello);

absl::Status CheckRoomForReader(const Config& config, const Roster& roster);

// Before the start. Surplus servers and readers fit: they wait for it.
absl::Status CheckFitsLobby(const Config& config, const Roster& roster, const proto::Hello& hello);
bool CanStart(const Config& config, const Roster& roster);
// "missing worker 1; joined: worker 0 (host a, pid 7), ...".
std::string DescribeMissing(const Config& config, const Roster& roster);
// Fills the map's seats. Nodes that asked for no rank get the free ones, in the order that they
// came.
void SeatFounders(const Config& config, Roster& roster, proto::JobMap& map);

// After the start. Returns the rank for a new server or worker, or nothing while those who have it
// may yet turn out to be dead.
absl::StatusOr<std::optional<int>> FindRank(const proto::JobMap& map, const Roster& roster,
                                            const Roster::Entry& newcomer);
// Refuses a new server that could not hold its share, unless it is as large as another: that one
// would do no better, and part of a share is then all the help there is.
absl::Status CheckLargeEnough(const proto::JobMap& map, const proto::Node& server, int rank,
                              const Loads& loads);
// For the next version of `map`.
void Seat(Roster::Entry& entry, int rank, proto::JobMap& map);

}  // namespace kvstore
