#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "protocol/control.pb.h"
#include "protocol/key_spec.h"

namespace kvstore {

// Enough that a hundred servers' shares differ by 2.5%.
inline constexpr std::uint32_t kNumShards = 4096;

// A key's blocks go to consecutive shards, so that one large key alone loads all servers evenly.
inline std::uint32_t ShardOf(KeyId key, std::uint32_t block) {
  return static_cast<std::uint32_t>((key + block) % kNumShards);
}

// Which server holds each shard. The scheduler numbers its maps.
class ShardMap {
 public:
  // The first map of a job: shards are dealt out in turn.
  static ShardMap Even(int num_servers);
  static absl::StatusOr<ShardMap> FromProto(const proto::ShardMap& map, int num_servers);
  proto::ShardMap ToProto() const;

  int ServerOf(KeyId key, std::uint32_t block) const {
    return static_cast<int>(server_of_shard_[ShardOf(key, block)]);
  }

 private:
  ShardMap() = default;

  std::uint64_t version_ = 0;
  std::vector<std::uint32_t> server_of_shard_;
};

}  // namespace kvstore
