#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "protocol/control.h"
#include "protocol/key_spec.h"

// The job map: who is in the job, and which servers hold each shard. The scheduler numbers and
// publishes it, and every node routes by it. A JobMap is immutable, so threads may share one.
namespace kvstore {

// Identifies one server process. A replacement inherits its rank, which users see, but not its id.
using ServerId = int;
inline constexpr ServerId kNoServer = -1;

// A node's work is split into lanes, which share nothing: each has its own shards and connections,
// and talks only to the same lane of other nodes.
inline constexpr int kMostLanes = 16;

struct MapVersion {
  std::uint64_t term = 0;
  std::uint64_t number = 0;

  auto operator<=>(const MapVersion&) const = default;
};

proto::MapVersion ToProto(MapVersion version);
MapVersion FromProto(const proto::MapVersion& version);

// The servers that hold a shard. The backup and the joining copy are the primary's followers.
struct Copies {
  ServerId primary = kNoServer;
  ServerId backup = kNoServer;
  ServerId joining = kNoServer;

  bool HasFollower(ServerId server) const { return server == backup || server == joining; }
  bool Has(ServerId server) const { return server == primary || HasFollower(server); }
  bool operator==(const Copies&) const = default;
};

inline Copies CopiesOf(const proto::JobMap& map, int shard) {
  return {map.primary(shard), map.backup(shard), map.joining(shard)};
}

inline bool IsLive(const proto::NodeSlot& slot) {
  return slot.state() == proto::NodeSlot::PRESENT || slot.state() == proto::NodeSlot::DRAINING;
}

// Returns the worker's rank or the server's id of the slot that this process has, or had.
std::optional<int> FindSlot(const proto::JobMap& map, Role role, std::uint64_t incarnation);
const proto::NodeSlot& SlotOf(const proto::JobMap& map, Role role, int index);
std::vector<ServerId> LiveServers(const proto::JobMap& map);
// Returns text such as "server 1 (host a, pid 7)".
std::string Describe(Role role, const proto::NodeSlot& slot);

// Whether a store of this type updates a key once for all workers, not for each push.
inline bool HasRounds(const std::string& store_type) {
  return store_type != "dist_async" && store_type != "dist_ssp";
}

// A checked proto::JobMap, with lookups.
class JobMap {
 public:
  static absl::StatusOr<std::shared_ptr<const JobMap>> FromProto(const proto::JobMap& map);

  const proto::JobMap& proto() const { return map_; }
  proto::MapNotice notice() const;
  // The map as an encoded control message, ready to forward.
  const Message& message() const { return message_; }
  MapVersion version() const { return kvstore::FromProto(proto().version()); }
  WorkerPolicy on_worker_death() const {
    return static_cast<WorkerPolicy>(proto().on_worker_death());
  }
  bool synchronous() const { return HasRounds(proto().store_type()); }
  bool bounds_staleness() const { return proto().store_type() == "dist_ssp"; }

  int num_shards() const { return proto().primary_size(); }
  // A key's blocks go to consecutive shards, so that one large key alone loads all servers evenly.
  int ShardOf(KeyId key, std::uint32_t block) const {
    return static_cast<int>((key + block) % static_cast<std::uint64_t>(num_shards()));
  }
  int num_lanes() const { return proto().lanes(); }
  // The initial servers lead consecutive shards in turn, so this loads each one's lanes evenly.
  int LaneOfShard(int shard) const { return shard / proto().initial_servers() % num_lanes(); }
  int LaneOf(KeyId key, std::uint32_t block) const {
    return num_lanes() == 1 ? 0 : LaneOfShard(ShardOf(key, block));
  }
  Copies CopiesOf(KeyId key, std::uint32_t block) const {
    return kvstore::CopiesOf(proto(), ShardOf(key, block));
  }
  ServerId PrimaryOf(KeyId key, std::uint32_t block) const {
    return proto().primary(ShardOf(key, block));
  }

  const proto::NodeSlot& worker(int rank) const { return proto().workers(rank); }
  const proto::NodeSlot& server(ServerId id) const { return proto().servers(id); }
  bool Serves(ServerId id) const { return id < proto().servers_size() && IsLive(server(id)); }
  // Whether `map` is of this job, and newer.
  bool Precedes(const proto::JobMap& map) const;
  // Fails if a restarted scheduler made this map without having heard of `earlier`. Then a copy
  // that this map trusts may lack updates.
  absl::Status CheckFollows(const JobMap& earlier) const;

 private:
  proto::JobMap map_;
  Message message_;
};

}  // namespace kvstore
