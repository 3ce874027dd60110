#include "protocol/placement.h"

#include <algorithm>
#include <utility>

namespace kvstore {

ShardMap ShardMap::Even(int num_servers) {
  ShardMap map;
  map.version_ = 1;
  for (std::uint32_t shard = 0; shard < kNumShards; ++shard) {
    map.server_of_shard_.push_back(shard % static_cast<std::uint32_t>(num_servers));
  }
  return map;
}

absl::StatusOr<ShardMap> ShardMap::FromProto(const proto::ShardMap& map, int num_servers) {
  const auto& servers = map.server_of_shard();
  if (servers.size() != kNumShards ||
      std::cmp_greater_equal(*std::max_element(servers.begin(), servers.end()), num_servers)) {
    return absl::InternalError("the scheduler sent a malformed shard map.");
  }
  ShardMap result;
  result.version_ = map.version();
  result.server_of_shard_.assign(servers.begin(), servers.end());
  return result;
}

proto::ShardMap ShardMap::ToProto() const {
  proto::ShardMap map;
  map.set_version(version_);
  map.mutable_server_of_shard()->Add(server_of_shard_.begin(), server_of_shard_.end());
  return map;
}

}  // namespace kvstore
