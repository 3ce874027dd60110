#pragma once

#include <cstdint>
#include <string>

#include "protocol/job_map.h"

namespace kvstore {

// A server's memory under a map. Every node computes the same from the limits that the servers
// declared, so workers, servers and the scheduler agree on what fits.
struct MemoryBudget {
  // Of the limit that leaves the server least.
  static MemoryBudget Of(const proto::JobMap& map, const proto::Node& server);
  static MemoryBudget Of(const proto::JobMap& map, const proto::MemoryLimit& limit);

  // "its limit of 500.0 MiB (KVSTORE_SERVER_MEMORY) leaves 450.0 MiB".
  std::string Describe() const;

  std::string name;
  // The servers that share the limit, and this one's part of it.
  int sharers = 1;
  std::int64_t limit = 0;
  // Kept free for messages on their way, and for the work of an update.
  std::int64_t reserve = 0;
  // For blocks: the limit, less the reserve and the process itself.
  std::int64_t capacity = 0;
};

}  // namespace kvstore
