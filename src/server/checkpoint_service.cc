#include "server/checkpoint_service.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "checkpoint/key_match.h"
#include "checkpoint/restore.h"

namespace kvstore {
namespace {

constexpr Duration kTimeToCancel = std::chrono::seconds(1);
// How long a network file system may take to show what another server has made.
constexpr Duration kTimeToAppear = std::chrono::seconds(5);

void AddKey(KeyId key, const std::string& optimizer, proto::CheckpointResult& result) {
  const auto& known = result.optimizers();
  const auto place = static_cast<int>(std::ranges::find(known, optimizer) - known.begin());
  if (place == known.size()) result.add_optimizers(optimizer);
  result.add_keys(key);
  result.add_key_optimizers(place);
}

// The keys that an optimizer has trained, each once.
std::vector<std::pair<KeyId, std::string>> TrainedKeys(const ShardStore& store) {
  std::vector<std::pair<KeyId, std::string>> trained;
  for (const SavedBlock& block : store.Snapshot()) {
    const std::string& rule = block.partition ? block.partition->layout().rule : block.image.rule;
    if (Trains(rule) && (trained.empty() || trained.back().first != block.key->id()))
      trained.emplace_back(block.key->id(), rule);
  }
  return trained;
}

}  // namespace

CheckpointService::~CheckpointService() {
  if (!thread_) return;
  tasks_.front()->cancelled = true;
  // Storage that hangs must not keep the process.
  thread_->JoinWithin(kTimeToCancel);
}

void CheckpointService::Accept(SessionId from, const proto::Control& request) {
  Task& task = *tasks_.emplace_back(std::make_shared<Task>());
  task.from = from;
  task.request = request;
  task.map = node_.admission.map;
  task.lanes.resize(task.map->num_lanes());
  if (tasks_.size() == 1) Gather();
}

void CheckpointService::OnEveryLane(const LaneWork& work, Step next) {
  const std::shared_ptr<Task> task = tasks_.front();
  const int lanes = task->lanes_at_work = task->map->num_lanes();
  const auto done = [this, task, next] {
    if (--task->lanes_at_work == 0)
      lanes_.front()([this, next](ShardStore& lane_0, Instant /*now*/) { (this->*next)(lane_0); });
  };
  for (int lane = 0; lane < lanes; ++lane) {
    lanes_[lane]([work, done, &share = task->lanes[lane]](ShardStore& store, Instant now) {
      work(share, store, now, done);
    });
  }
}

void CheckpointService::Gather() {
  const auto gather = [step = tasks_.front()->request.checkpoint().step()](
                          LaneShare& share, ShardStore& store, Instant /*now*/, const auto& done) {
    share.shards = store.LedShards();
    if (step == proto::CheckpointTask::WRITE) share.blocks = store.Snapshot();
    if (step == proto::CheckpointTask::LIST_OPTIMIZERS) share.trained = TrainedKeys(store);
    if (step == proto::CheckpointTask::VERIFY || step == proto::CheckpointTask::LOAD)
      share.keys = store.Keys();
    done();
  };
  OnEveryLane(gather, &CheckpointService::StartWork);
}

// The thread can outlive the server, so it reaches the rest only through the mailbox.
void CheckpointService::StartWork(ShardStore& /*lane_0*/) {
  thread_ = node_.host.Spawn([this, task = tasks_.front(), self = node_.admission.seat,
                              place = place_, post = lanes_.front()] {
    task->status.Update(Catching([&] { task->status = Work(*task, self, place); }));
    post([this](ShardStore& lane_0, Instant /*now*/) { OnWorked(lane_0); });
  });
}

absl::Status CheckpointService::Work(Task& task, ServerId self, const CheckpointPlace& place) {
  proto::CheckpointTask& order = *task.request.mutable_checkpoint();
  if (order.step() == proto::CheckpointTask::LIST_OPTIMIZERS) {
    absl::flat_hash_set<KeyId> listed;
    for (const LaneShare& lane : task.lanes) {
      for (const auto& [key, optimizer] : lane.trained)
        if (listed.insert(key).second) AddKey(key, optimizer, task.result);
    }
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> path = place.Allow(order.path());
  KV_RETURN_IF_ERROR(path.status());
  order.set_path(*std::move(path));
  const Progress progress = [&] {
    task.progressed = true;
    return !task.cancelled;
  };
  const SaveOptions options = {.keep = order.keep(), .allow_nan = order.allow_nan()};
  const std::vector<std::string> receipts(order.receipts().begin(), order.receipts().end());
  if (order.step() == proto::CheckpointTask::WRITE ||
      order.step() == proto::CheckpointTask::PUBLISH)
    AwaitSave(order.path(), order.folder(), receipts, kTimeToAppear, progress);
  switch (order.step()) {
    case proto::CheckpointTask::BEGIN:
      task.result.set_folder(ValueOrThrow(BeginSave(order.path())));
      return absl::OkStatus();
    case proto::CheckpointTask::WRITE: {
      std::vector<SavedBlock> blocks;
      for (LaneShare& lane : task.lanes)
        for (SavedBlock& block : std::exchange(lane.blocks, {})) blocks.push_back(std::move(block));
      const absl::StatusOr<std::string> receipt =
          WritePart(order.path(), order.folder(), self, blocks, progress, options);
      task.result.set_receipt(receipt.value_or(""));
      return receipt.status();
    }
    case proto::CheckpointTask::PUBLISH:
      return PublishSave(order.path(), order.folder(), receipts, order.blob(), options);
    case proto::CheckpointTask::DISCARD:
      DiscardSave(order.path(), order.folder());
      return absl::OkStatus();
    default:
      return Read(task, progress);
  }
}

absl::Status CheckpointService::Read(Task& task, const Progress& progress) {
  const proto::CheckpointTask& order = task.request.checkpoint();
  const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(order.path());
  KV_RETURN_IF_ERROR(checkpoint.status());
  task.result.set_folder(checkpoint->folder());
  const bool keeps = order.step() == proto::CheckpointTask::LOAD;
  if (keeps && checkpoint->folder() != order.folder()) return absl::OkStatus();
  if (keeps) {
    task.result.set_blob(checkpoint->blob());
    for (const SavedKey& key : checkpoint->keys()) {
      AddKey(key.spec.id(), key.TrainedBy(), task.result);
      task.result.add_rounds(key.rounds);
    }
  }
  const JobMap& map = *task.map;
  std::vector<std::shared_ptr<const KeySpec>> keys;
  std::vector<bool> leads(map.num_shards());
  for (const LaneShare& lane : task.lanes) {
    keys.insert(keys.end(), lane.keys.begin(), lane.keys.end());
    for (const int shard : lane.shards) leads[shard] = true;
  }
  if (!keeps && !order.allow_unrelated()) KV_RETURN_IF_ERROR(CheckRelated(*checkpoint, keys));
  return ReadBlocks(
      *checkpoint, keys,
      [&](KeyId key, std::uint32_t block) { return leads[map.ShardOf(key, block)]; },
      [&](SavedBlock saved) {
        LaneShare& lane = task.lanes[map.LaneOf(saved.key->id(), saved.block)];
        if (keeps) lane.blocks.push_back(std::move(saved));
        return progress();
      },
      // Every server and every attempt must partition a new table alike.
      map.proto().founding_servers());
}

void CheckpointService::OnWorked(ShardStore& lane_0) {
  std::exchange(thread_, nullptr)->Join();
  const Task& task = *tasks_.front();
  // Once its asker has gone, training may be under way again, and a load would turn it back. Any
  // other end of the call passes through here first, and so follows the load in every lane.
  if (task.request.checkpoint().step() != proto::CheckpointTask::LOAD || !task.status.ok() ||
      lane_0.sessions().Find(task.from) == nullptr) {
    return Answer(lane_0);
  }
  const auto load = [](LaneShare& share, ShardStore& store, Instant now, const auto& done) {
    store.Load(std::exchange(share.blocks, {}), now, [&share, done](bool confirmed) {
      share.confirmed = confirmed;
      done();
    });
  };
  OnEveryLane(load, &CheckpointService::Answer);
}

void CheckpointService::Answer(ShardStore& lane_0) {
  const std::shared_ptr<Task> task = std::move(tasks_.front());
  tasks_.pop_front();
  const std::string self = Describe(Role::kServer, task->map->server(node_.admission.seat));
  proto::Control reply = ReplyTo(task->request.request_id(), WithContext(task->status, self));
  proto::CheckpointResult& result = *reply.mutable_checkpoint_result() = std::move(task->result);
  for (const LaneShare& lane : task->lanes) {
    if (lane.confirmed) result.mutable_shards()->Add(lane.shards.begin(), lane.shards.end());
  }
  lane_0.sessions().Send(task->from, reply);
  if (!tasks_.empty()) Gather();
}

void CheckpointService::ReportProgress(Sessions& sessions) {
  if (tasks_.empty()) return;
  Task& task = *tasks_.front();
  if (sessions.Find(task.from) == nullptr) task.cancelled = true;
  if (!task.progressed.exchange(false) && !progressed_.exchange(false)) return;
  proto::Control notice;
  notice.mutable_waiting();
  for (const auto& each : tasks_) sessions.Send(each->from, notice);
}

}  // namespace kvstore
