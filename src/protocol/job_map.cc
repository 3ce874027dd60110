#include "protocol/job_map.h"

#include "absl/strings/str_format.h"

namespace kvstore {

proto::MapVersion ToProto(MapVersion version) {
  proto::MapVersion result;
  result.set_term(version.term);
  result.set_number(version.number);
  return result;
}

MapVersion FromProto(const proto::MapVersion& version) {
  return {version.term(), version.number()};
}

std::optional<int> FindSlot(const proto::JobMap& map, Role role, std::uint64_t incarnation) {
  if (role != Role::kWorker && role != Role::kServer) return std::nullopt;
  const auto& slots = role == Role::kWorker ? map.workers() : map.servers();
  for (int index = 0; index < slots.size(); ++index) {
    if (slots[index].node().incarnation() == incarnation) return index;
  }
  return std::nullopt;
}

const proto::NodeSlot& SlotOf(const proto::JobMap& map, Role role, int index) {
  return role == Role::kWorker ? map.workers(index) : map.servers(index);
}

std::vector<ServerId> LiveServers(const proto::JobMap& map) {
  std::vector<ServerId> live;
  for (ServerId id = 0; id < map.servers_size(); ++id) {
    if (IsLive(map.servers(id))) live.push_back(id);
  }
  return live;
}

std::string Describe(Role role, const proto::NodeSlot& slot) {
  return Describe(NodeId{role, slot.rank()}, slot.node());
}

absl::StatusOr<std::shared_ptr<const JobMap>> JobMap::FromProto(const proto::JobMap& map) {
  const auto serves = [&](ServerId id) {
    return id >= 0 && id < map.servers_size() && IsLive(map.servers(id));
  };
  bool sound = map.workers_size() > 0 && map.primary_size() > 0 &&
               map.backup_size() == map.primary_size() &&
               map.joining_size() == map.primary_size() && map.lanes() > 0 &&
               map.lanes() <= kMostLanes && map.initial_servers() > 0;
  for (int rank = 0; sound && rank < map.workers_size(); ++rank)
    sound = map.workers(rank).rank() == rank;
  for (int shard = 0; sound && shard < map.primary_size(); ++shard) {
    const Copies copies = kvstore::CopiesOf(map, shard);
    sound = serves(copies.primary) && !copies.HasFollower(copies.primary) &&
            (copies.backup == kNoServer || serves(copies.backup)) &&
            (copies.joining == kNoServer ||
             (serves(copies.joining) && copies.joining != copies.backup));
  }
  if (!sound) return absl::InternalError("its map of the job is malformed");
  auto result = std::make_shared<JobMap>();
  proto::Control control;
  *control.mutable_map() = map;
  result->message_ = Encode(control);
  result->map_ = std::move(*control.mutable_map());
  return result;
}

proto::MapNotice JobMap::notice() const {
  proto::MapNotice notice;
  notice.set_job_id(proto().job_id());
  *notice.mutable_version() = proto().version();
  return notice;
}

bool JobMap::Precedes(const proto::JobMap& map) const {
  return map.job_id() == proto().job_id() && map.workers_size() == proto().workers_size() &&
         map.primary_size() == num_shards() && map.lanes() == num_lanes() &&
         map.initial_servers() == proto().initial_servers() &&
         version() < kvstore::FromProto(map.version());
}

absl::Status JobMap::CheckFollows(const JobMap& earlier) const {
  if (earlier.version().term == version().term ||
      earlier.version() <= kvstore::FromProto(proto().recovered_from())) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrFormat(
      "the restarted scheduler did not hear of map %d, which only nodes that it could not reach "
      "had got, so a copy that it trusts may lack updates. Restart the job from a checkpoint.",
      earlier.version().number));
}

}  // namespace kvstore
