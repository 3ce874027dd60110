#include "sim/launcher.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "node/scheduler_client.h"
#include "scheduler/scheduler.h"
#include "server/server.h"
#include "sim/programs.h"
#include "sim/reference.h"

namespace kvstore::sim {
namespace {

constexpr int kMostRestarts = 24;

bool WasFenced(const absl::Status& outcome) {
  return absl::StrContains(outcome.message(), "was fenced");
}

}  // namespace

void Launcher::StartJob() {
  std::vector<NodeId> ids = {{Role::kScheduler, -1}};
  for (int rank = 0; rank < plan_.config.num_servers; ++rank) ids.push_back({Role::kServer, rank});
  for (int rank = 0; rank < plan_.config.num_workers; ++rank) ids.push_back({Role::kWorker, rank});
  for (int i = 0; i < plan_.readers; ++i) ids.push_back({Role::kReader, -1});
  for (const NodeId id : ids) world_.After(world_.dice().UpTo(20ms), [this, id] { StartRole(id); });
}

void Launcher::AddServer() { StartRole({Role::kServer, next_server_rank_++}); }

void Launcher::Drain(int rank) {
  ++drains_pending_;
  const auto kvctl = [this, rank](Process& process, const Config& config, const Registry&) {
    SchedulerClient scheduler_client(config, process);
    KV_RETURN_IF_ERROR(scheduler_client.Join({}).status());
    proto::Control request;
    request.mutable_drain()->set_rank(rank);
    KV_RETURN_IF_ERROR(scheduler_client.Ask(request).status());
    world_.Count("path: server drained");
    return absl::OkStatus();
  };
  Start({Role::kReader, -1}, kvctl).drains = true;
}

void Launcher::StartRole(NodeId id) {
  Start(id, [this](Process& process, const Config& config, const Registry& registry) {
    if (config.role == Role::kScheduler) return RunScheduler(config, process);
    if (config.role == Role::kServer) return RunServer(config, registry, process);
    config.role == Role::kWorker ? RunWorker(process, config, registry, model_, folder_)
                                 : RunReader(process, config, registry, model_);
    return absl::OkStatus();
  });
}

Launcher::Node& Launcher::Start(NodeId id, Main main) {
  const int serial = static_cast<int>(nodes_.size());
  const std::string label = absl::StrFormat("%s%s#%d", NameOf(id.role),
                                            id.rank >= 0 ? std::to_string(id.rank) : "", serial);
  const std::string host = id.role == Role::kServer
                               ? absl::StrFormat("10.0.1.%d", id.rank % plan_.server_hosts + 1)
                               : plan_.config.scheduler.host;
  Node& node =
      nodes_.emplace_back(Node{std::make_unique<Process>(world_, network_, id, label, host)});
  Process& process = *node.process;

  Config config = plan_.config;
  config.role = id.role;
  config.checkpoint_dir = folder_;
  if (id.rank >= 0 && plan_.gives_ranks) config.rank = id.rank;
  if (plan_.tight && observer_.map() && world_.dice().OneIn(5)) *config.server_memory /= 2;
  // A replacement has its predecessor's address, or a new one.
  const int port = world_.dice().OneIn(2) ? 7000 + id.rank : 8000 + serial;
  config.bind = id.role == Role::kScheduler ? config.scheduler : Endpoint{host, port};
  Registry registry = MakeRegistry();
  registry.AddVan(config.van, [this, &process] { return network_.MakeVan(process, Plane::kData); });

  ++running_;
  world_.Trace("starts " + label);
  process.Start([&process, main = std::move(main), config,
                 registry] { return main(process, config, registry); },
                [this, &node] { OnExit(node); });
  return node;
}

void Launcher::OnExit(Node& node) {
  const Process& process = *node.process;
  const NodeId id = process.id();
  --running_;
  last_change_ = std::max(last_change_, world_.now());
  if (id.role == Role::kScheduler && process.crashed()) {
    scheduler_is_late_ = true;
    verdict_was_cut_short_ |= observer_.job_is_done();
    if (observer_.IsInJob(process)) scheduler_lost_ = world_.now();
  }
  if (node.drains) --drains_pending_;
  if (!process.crashed()) Judge(node);
  if (node.drains || !ShouldRestart(process)) {
    if (id.role == Role::kWorker) OnWorkerGone();
    return;
  }
  const Duration delay = world_.dice().UpTo(1500ms);
  last_change_ = std::max(last_change_, world_.now() + delay);
  world_.After(delay, [this, id] {
    if (!closed_ && !workers_are_done()) {
      if (id.role == Role::kScheduler) scheduler_is_late_ = world_.now() > scheduler_lost_ + 500ms;
      return StartRole(id);
    }
    if (id.role == Role::kWorker) OnWorkerGone();
  });
}

void Launcher::Judge(const Node& node) {
  const Process& process = *node.process;
  const Role role = process.id().role;
  const absl::Status& outcome = process.outcome();
  if (role == Role::kScheduler) {
    closed_ = true;
    succeeded_ = outcome.ok();
  }
  if (outcome.ok()) return;
  if (WasFenced(outcome)) world_.Count(absl::StrFormat("path: %s fenced", NameOf(role)));
  if (absl::StrContains(outcome.message(), "is too small:")) world_.Count("path: server too small");
  const std::string story = process.label() + " ended with " + outcome.ToString();
  if (absl::IsInternal(outcome) || absl::StrContains(outcome.message(), "report this as a bug"))
    return world_.Violate(story);

  if (plan_.survivable && !MayFail(node))
    world_.Violate("the job should have survived, but " + story);
}

bool Launcher::MayFail(const Node& node) const {
  const Process& process = *node.process;
  const Role role = process.id().role;
  const bool trained = (model_.finished | model_.buried) == model_.all_ranks();
  if (observer_.gave_up() && plan_.mortal_workers) return true;
  // A new scheduler cannot tell servers that have ended well from dead ones.
  if (verdict_was_cut_short_ || (role != Role::kWorker && trained && scheduler_is_late_))
    return true;
  if (role == Role::kScheduler) return false;
  if (!observer_.IsInJob(process) || node.drains) return true;
  if (role == Role::kReader) return node.excused || trained;
  return node.excused && (WasFenced(process.outcome()) || trained);
}

bool Launcher::ShouldRestart(const Process& process) {
  const Role role = process.id().role;
  const bool died =
      process.crashed() || WasFenced(process.outcome()) ||
      (role == Role::kWorker && !process.outcome().ok() && observer_.IsInJob(process));
  if (closed_ || !died || !plan_.restarts) return false;
  if (role == Role::kWorker && plan_.policy() == WorkerPolicy::kFail) return false;
  const bool needed =
      role == Role::kScheduler || (role == Role::kWorker && plan_.policy() == WorkerPolicy::kWait);
  if (needed && plan_.survivable) return true;
  return ++restarts_ <= kMostRestarts && !world_.dice().OneIn(needed ? 12 : 4);
}

void Launcher::OnWorkerGone() {
  if (--workers_left_ > 0) return;
  // These would wait out their timeout for a job that is over.
  for (Process* process : Alive()) {
    if (!observer_.IsInJob(*process) && process->id().role != Role::kScheduler) process->Crash();
  }
}

void Launcher::Excuse(const Process& process) {
  for (Node& node : nodes_) node.excused |= node.process.get() == &process;
}

void Launcher::KillAll() {
  closed_ = true;
  for (Process* process : Alive()) process->Crash();
}

std::vector<Process*> Launcher::Alive() const {
  std::vector<Process*> alive;
  for (const Node& node : nodes_) {
    if (node.process->alive()) alive.push_back(node.process.get());
  }
  return alive;
}

std::vector<Process*> Launcher::Alive(Role role) const {
  std::vector<Process*> alive = Alive();
  std::erase_if(alive, [&](const Process* process) { return process->id().role != role; });
  return alive;
}

void Launcher::JudgeJob() {
  const bool complete =
      plan_.shrinks() ? model_.finished != 0 : model_.finished == model_.all_ranks();
  if (!complete && succeeded_)
    world_.Violate("the scheduler reported success for an unfinished job");
  if (!complete && plan_.survivable && !(observer_.gave_up() && plan_.mortal_workers))
    world_.Violate("the job should have survived, but did not finish");
  if (!plan_.survivable) world_.Count(complete ? "end: finished against the odds" : "end: failed");
}

}  // namespace kvstore::sim
