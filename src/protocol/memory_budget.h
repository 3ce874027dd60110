#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "protocol/job_map.h"

// The arithmetic of a server's memory: its budget, and the charge for each block. Every node
// computes these from the limits in the job map, so workers, servers and the scheduler agree on
// what fits. Any thread may call them.
namespace kvstore {

// More than any machine has, and far from overflowing in a sum.
inline constexpr std::int64_t kNoMemoryLimit = std::int64_t{1} << 50;
inline std::int64_t BytesFromWire(std::uint64_t bytes) {
  return static_cast<std::int64_t>(std::min<std::uint64_t>(bytes, kNoMemoryLimit));
}

// How a server's memory limit is divided under one map.
struct MemoryBudget {
  // Returns the budget under the server's tightest limit.
  static MemoryBudget Of(const proto::JobMap& map, const proto::Node& server);
  static MemoryBudget Of(const proto::JobMap& map, const proto::MemoryLimit& limit);

  // Returns text such as "its limit of 500.0 MiB (KVSTORE_SERVER_MEMORY) leaves 450.0 MiB for...".
  std::string Describe() const;
  // Whether a server that holds tables should warn, and what to say after its name.
  bool IsNearlyFull(std::int64_t room) const { return room - for_small_tables() < capacity / 5; }
  std::string DescribeNearlyFull(std::int64_t room) const;

  // Large tables leave this much of the capacity free, and a table is small while it is under this.
  // So a job that one table has filled can still store its progress in another, and save.
  std::int64_t for_small_tables() const { return reserve / 2; }
  // How far keys that a program cannot do without may go beyond the room.
  std::int64_t tolerance() const { return reserve / 4; }

  std::string name;
  // How many servers share the limit, and this server's part of it.
  int sharers = 1;
  std::int64_t limit = 0;
  // The bytes kept free for messages in flight, and for the work of an update.
  std::int64_t reserve = 0;
  // The bytes left for blocks: the limit, less the reserve and the process itself.
  std::int64_t capacity = 0;
};

// A charge is what a server counts against its capacity. It is never less than the real cost.

// The charge for one copy of a dense block, with `states` arrays of optimizer state.
std::int64_t DenseCharge(const JobMap& map, const KeySpec& key, std::uint32_t block, int states);
// The primary's further charge, for the pushes that wait for the last of their round.
std::int64_t WaitingCharge(const JobMap& map, const KeySpec& key, std::uint32_t block);
// The charge for the buffers in which an unsplit key's block arrives and is passed on, which
// outgrow the reserve. Only the largest key's counts.
std::int64_t WorkingCharge(const KeySpec& key);
// The charge for one copy of a partition whose records and index take `bytes`, and its inverse.
std::int64_t PartitionCharge(const JobMap& map, std::int64_t bytes);
std::int64_t PartitionBytesWithin(const JobMap& map, std::int64_t charge);

}  // namespace kvstore
