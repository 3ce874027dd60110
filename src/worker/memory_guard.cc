#include "worker/memory_guard.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "glog/logging.h"

namespace kvstore {
namespace {

// So much of a collective call's arrays fits in any server's reserve, and is not worth a question.
constexpr std::size_t kSmallScratchBytes = std::size_t{1} << 20;

}  // namespace

MemoryGuard::MemoryGuard(SchedulerClient& scheduler_client, Engine& engine,
                         const std::shared_ptr<const JobMap>& first_map)
    : engine_(engine), first_servers_(LiveServers(first_map->proto())), keys_(first_map) {
  newest_->map = first_map;
  scheduler_client.WatchMaps([newest = newest_](const std::shared_ptr<const JobMap>& map) {
    const std::lock_guard lock(newest->mutex);
    newest->map = map;
  });
}

std::shared_ptr<const JobMap> MemoryGuard::map() const {
  const std::lock_guard lock(newest_->mutex);
  return newest_->map;
}

absl::StatusOr<MemoryGuard::Init> MemoryGuard::BeginInit(std::span<const NewKey> keys,
                                                         bool check) const {
  const std::shared_ptr<const JobMap> now = map();
  // Servers may have been added for the very purpose.
  check &= LiveServers(now->proto()) == first_servers_;
  Init init = {keys_, ServerMemory(now)};
  for (const NewKey& key : keys) {
    init.all_keys.Add(key.spec);
    if (check) KV_RETURN_IF_ERROR(init.all_keys.CheckCapacity(key.spec.Label()));
  }
  return init;
}

void MemoryGuard::Accept(Init init, bool warn) {
  if (warn && keys_.CheckSurvivesADeath().ok()) {
    const absl::Status survives = init.all_keys.CheckSurvivesADeath();
    LOG_IF(WARNING, !survives.ok()) << survives.message();
  }
  keys_ = std::move(init.all_keys);
}

absl::Status MemoryGuard::PlanState(const proto::Settings& settings,
                                    const std::vector<KeyId>& keys) {
  proto::Control request;
  proto::PlanState& plan = *request.mutable_plan_state();
  plan.set_settings(settings.SerializeAsString());
  plan.mutable_keys()->Add(keys.begin(), keys.end());
  const absl::StatusOr<ControlRequests::Replies> asked = engine_.AskInEveryLane(request);
  KV_RETURN_IF_ERROR(asked.status());
  const ServerMemory servers(map());
  const ServerMemory::Rooms rooms = servers.RoomsIn(asked->replies);
  KV_RETURN_IF_ERROR(
      servers.CheckRoom("the state of optimizer '" + settings.optimizer() + "'", rooms));
  if (std::ranges::all_of(rooms, [](const auto& each) { return each.second.needed == 0; }))
    return absl::OkStatus();
  plan.set_reserve(true);
  return engine_.AskInEveryLane(request).status();
}

absl::Status MemoryGuard::CheckScratch(const KeySpec& key, std::uint32_t epoch) {
  const std::shared_ptr<const JobMap> now = map();
  if (key.nbytes() * now->proto().workers_size() <= kSmallScratchBytes ||
      (scratch_ && key.nbytes() <= scratch_->nbytes())) {
    return absl::OkStatus();
  }
  proto::Control no_keys;
  no_keys.mutable_find_keys();
  const absl::StatusOr<ControlRequests::Replies> asked =
      engine_.Ask(no_keys, ControlRequests::Whom::kAllServers);
  KV_RETURN_IF_ERROR(asked.status());
  proto::Barrier next;
  next.set_epoch(epoch);
  ServerMemory needed(now);
  ServerMemory freed(now);
  needed.Add(key.AsScratch(next));
  if (scratch_) freed.Add(*scratch_);
  return needed.CheckRoom(key.name(), needed.RoomsIn(asked->replies), &freed);
}

}  // namespace kvstore
