#include "server/checkpoint_service.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "checkpoint/restore.h"

namespace kvstore {
namespace {

constexpr Duration kTimeToCancel = std::chrono::seconds(1);
// How long a network file system may take to show what another server has made.
constexpr Duration kTimeToAppear = std::chrono::seconds(5);

bool ChangesBlocks(proto::CheckpointTask::Step step) {
  return step == proto::CheckpointTask::UNLOAD || step == proto::CheckpointTask::LOAD;
}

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
    if (step == proto::CheckpointTask::VERIFY || ChangesBlocks(step))
      share.holdings = store.Holdings();
    done();
  };
  OnEveryLane(gather, &CheckpointService::StartWork);
}

// The thread can outlive the server, so it reaches the rest only through the mailbox.
void CheckpointService::StartWork(ShardStore& /*lane_0*/) {
  thread_ = node_.host.Spawn([this, task = tasks_.front(), self = node_.admission.slot,
                              config = node_.config, post = lanes_.front()] {
    task->status = Catching([&] { Work(*task, self, config); });
    post([this](ShardStore& lane_0, Instant /*now*/) { OnWorked(lane_0); });
  });
}

void CheckpointService::Work(Task& task, ServerId self, const Config& config) {
  proto::CheckpointTask& order = *task.request.mutable_checkpoint();
  if (order.step() == proto::CheckpointTask::LIST_OPTIMIZERS) {
    absl::flat_hash_set<KeyId> listed;
    for (const LaneShare& lane : task.lanes) {
      for (const auto& [key, optimizer] : lane.trained)
        if (listed.insert(key).second) AddKey(key, optimizer, task.result);
    }
    return;
  }
  order.set_path(AllowCheckpointPath(config, order.path()));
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
      return;
    case proto::CheckpointTask::WRITE: {
      std::vector<SavedBlock> blocks;
      for (LaneShare& lane : task.lanes)
        for (SavedBlock& block : std::exchange(lane.blocks, {})) blocks.push_back(std::move(block));
      task.result.set_receipt(
          ValueOrThrow(WritePart(order.path(), order.folder(), self, blocks, progress, options)));
      return;
    }
    case proto::CheckpointTask::PUBLISH:
      return ThrowIfError(
          PublishSave(order.path(), order.folder(), receipts, order.blob(), options));
    case proto::CheckpointTask::DISCARD:
      return DiscardSave(order.path(), order.folder());
    default:
      return Read(task, self, progress);
  }
}

void CheckpointService::Read(Task& task, ServerId self, const Progress& progress) {
  const proto::CheckpointTask& order = task.request.checkpoint();
  const bool verifies = !ChangesBlocks(order.step());
  if (!task.loader) {
    std::vector<Holdings> lanes;
    lanes.reserve(task.lanes.size());
    for (LaneShare& lane : task.lanes) lanes.push_back(std::move(lane.holdings));
    CheckpointLoader loader(order.path(), self, std::move(lanes),
                            order.allow_unrelated() || !verifies);
    task.result.set_folder(loader.checkpoint().folder());
    // Another save has been published since the files were verified.
    if (!verifies && loader.checkpoint().folder() != order.folder()) return;
    task.loader = std::move(loader);
  }
  CheckpointLoader& loader = *task.loader;
  if (verifies) {
    task.result.set_tight(loader.CheckFits());
    return loader.Verify(progress);
  }
  if (order.step() == proto::CheckpointTask::UNLOAD) return;
  const auto take = [&](SavedBlock saved) {
    task.lanes[task.map->LaneOf(saved.key->id(), saved.block)].blocks.push_back(std::move(saved));
  };
  loader.ReadMore(take, progress);
  if (!loader.done()) return;
  task.result.set_blob(loader.checkpoint().blob());
  for (const SavedKey& key : loader.checkpoint().keys()) {
    AddKey(key.spec.id(), key.TrainedBy(), task.result);
    task.result.add_rounds(key.rounds);
  }
}

void CheckpointService::OnWorked(ShardStore& lane_0) {
  std::exchange(thread_, nullptr)->Join();
  const Task& task = *tasks_.front();
  const proto::CheckpointTask::Step step = task.request.checkpoint().step();
  // If the worker that asked has gone, training may be under way again, and a load would undo it.
  // Otherwise the call cannot end before this task is answered, which is after every lane has
  // loaded.
  if (!ChangesBlocks(step) || !task.loader || !task.status.ok() ||
      lane_0.sessions().Find(task.from) == nullptr) {
    return Answer(lane_0);
  }
  const auto change = [step, checkpoint = task.loader->checkpoint(), is_last = task.loader->done()](
                          LaneShare& share, ShardStore& store, Instant now, const auto& done) {
    const auto confirm = [&share, done](bool confirmed) {
      share.confirmed &= confirmed;
      done();
    };
    if (step == proto::CheckpointTask::UNLOAD) return store.Unload(checkpoint.keys(), confirm);
    // An earlier attempt may have dropped keys that this generation lacks.
    store.Load(std::exchange(share.blocks, {}), now, [&store, is_last, confirm](bool confirmed) {
      confirm(confirmed && !(is_last && store.LeadsUnloadedBlocks()));
    });
  };
  OnEveryLane(change, &CheckpointService::OnLoaded);
}

void CheckpointService::OnLoaded(ShardStore& lane_0) {
  const Task& task = *tasks_.front();
  const bool goes_on = task.request.checkpoint().step() == proto::CheckpointTask::LOAD &&
                       !task.loader->done() &&
                       std::ranges::all_of(task.lanes, &LaneShare::confirmed);
  if (goes_on) return StartWork(lane_0);
  Answer(lane_0);
}

void CheckpointService::Answer(ShardStore& lane_0) {
  const std::shared_ptr<Task> task = std::move(tasks_.front());
  tasks_.pop_front();
  const std::string self = Describe(Role::kServer, task->map->server(node_.admission.slot));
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
