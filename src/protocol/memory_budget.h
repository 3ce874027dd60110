#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "protocol/job_map.h"

namespace kvstore {

// More than any machine has, and far from overflowing in a sum.
inline constexpr std::int64_t kNoMemoryLimit = std::int64_t{1} << 50;
inline std::int64_t BytesFromWire(std::uint64_t bytes) {
  return static_cast<std::int64_t>(std::min<std::uint64_t>(bytes, kNoMemoryLimit));
}

// A server's memory under a map. Every node computes the same from the limits that the servers
// declared, so workers, servers and the scheduler agree on what fits.
struct MemoryBudget {
  // Of the limit that leaves the server least.
  static MemoryBudget Of(const proto::JobMap& map, const proto::Node& server);
  static MemoryBudget Of(const proto::JobMap& map, const proto::MemoryLimit& limit);

  // "its limit of 500.0 MiB (KVSTORE_SERVER_MEMORY) leaves 450.0 MiB".
  std::string Describe() const;
  // Whether a server that holds tables should warn, and what to say after its name.
  bool IsNearlyFull(std::int64_t room) const { return room - for_small_tables() < capacity / 5; }
  std::string DescribeNearlyFull(std::int64_t room) const;

  // Large tables leave so much of the capacity free, and a table is small while it is under this.
  // So a job that one table has filled can still store its progress in another, and save.
  std::int64_t for_small_tables() const { return reserve / 2; }
  // How far keys that a program cannot do without may go beyond the room.
  std::int64_t tolerance() const { return reserve / 4; }

  std::string name;
  // The servers that share the limit, and this one's part of it.
  int sharers = 1;
  std::int64_t limit = 0;
  // Kept free for messages on their way, and for the work of an update.
  std::int64_t reserve = 0;
  // For blocks: the limit, less the reserve and the process itself.
  std::int64_t capacity = 0;
};

// What a server counts against that capacity. Each is at least what it takes from the system.

// One copy of a dense block, with so many arrays of optimizer state beside its value.
std::int64_t DenseCharge(const JobMap& map, const KeySpec& key, std::uint32_t block, int states);
// What its primary needs beyond that, for the pushes that wait for a round's last.
std::int64_t WaitingCharge(const JobMap& map, const KeySpec& key, std::uint32_t block);
// An unsplit key's block outgrows the reserve as it arrives, and as it is passed on. Only the
// largest key's counts.
std::int64_t WorkingCharge(const KeySpec& key);
// One copy of a table's partition whose records and index take `bytes`, and the inverse.
std::int64_t PartitionCharge(const JobMap& map, std::int64_t bytes);
std::int64_t PartitionBytesWithin(const JobMap& map, std::int64_t charge);

}  // namespace kvstore
