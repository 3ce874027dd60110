#include "scheduler/coordinator.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "protocol/thread_count.h"
#include "scheduler/admission.h"
#include "scheduler/layout.h"

namespace kvstore {
namespace {

// Closing a socket drops what it has not sent, so the scheduler lets the nodes hang up first.
constexpr Duration kTimeToHangUp = std::chrono::seconds(2);
// Each map goes to every node. With one for each death or newcomer, a rack's failure would cost
// messages by the square, so a large job gathers them for a while after each map.
constexpr Duration kGatherPerHundredNodes = std::chrono::milliseconds(10);
// Long enough for a new job's workers to load their libraries. A restarted scheduler whose job is
// lost takes this long to say so.
constexpr Duration kLongestDoubt = std::chrono::seconds(45);

proto::Control VerdictOf(const Failure& outcome) {
  proto::Control verdict;
  if (outcome.status.ok()) {
    verdict.mutable_job_done();
  } else {
    *verdict.mutable_failure() = ToProto(outcome);
  }
  return verdict;
}

}  // namespace

Coordinator::Coordinator(const Config& config, std::uint64_t job_id, std::uint64_t term,
                         Instant now, proto::Pass pass)
    : config_(config),
      job_id_(job_id),
      term_(term),
      pass_(std::move(pass)),
      nodes_(config),
      start_up_(now),
      isolation_(now) {}

absl::Status Coordinator::OnMessage(Peer from, const proto::Control& message, Instant now) {
  Entry* node = nodes_.Find(from);
  if (node == nullptr && message.has_hello() && message.request_id() != 0) {
    OnHello(from, message, now);
    return absl::OkStatus();
  }
  // A node that has been refused or given up on does not know it at once.
  if (outcome_ || (node == nullptr && message.has_heartbeat())) return absl::OkStatus();
  if (node == nullptr) return absl::InvalidArgumentError("its sender is not in the job");
  node->last_heard = now;
  if (node->slot) isolation_.NoteProgress(now);

  if (message.has_heartbeat()) {
    OnHeartbeat(*node, from, message.heartbeat(), now);
  } else if (message.has_map()) {
    if (recovery_ && node->role() != Role::kReader)
      return recovery_->Hear(node->incarnation(), message.map());
  } else if (message.has_failure() && node->role() != Role::kReader) {
    // It may be an earlier job's, which must not end a new one.
    recovery_ && node->returning ? recovery_->NoteFailure(FromProto(message.failure()))
                                 : End(FromProto(message.failure()), now);
  } else if (message.has_withdrawal()) {
    effects_.messages.push_back({from, VerdictOf(FromProto(message.withdrawal()))});
    OnLost(from, message.withdrawal().message(), now);
  } else if (message.has_unreachable()) {
    if (node->slot) unreachable_.Add({node->role(), *node->slot}, message.unreachable(), now);
  } else if (message.has_drain() && running()) {
    OnDrain(from, message, now);
  } else if (message.has_barrier_request() && node->slot) {
    const absl::Status arrived = barriers_.Arrive(node->id(), from, message, now);
    if (absl::IsInternal(arrived)) End({arrived}, now);
    KV_RETURN_IF_ERROR(arrived);
    ReleaseBarriers(now);
  } else if (message.has_goodbye() && node->slot && node->role() == Role::kWorker) {
    OnGoodbye(*node, from, message, now);
  } else {
    return absl::InvalidArgumentError("the scheduler does not expect it from " + node->Name());
  }
  return absl::OkStatus();
}

void Coordinator::OnHello(Peer from, const proto::Control& request, Instant now) {
  const proto::Hello& hello = request.hello();
  if (const absl::Status fits = CheckHello(hello, now); !fits.ok()) {
    return Refuse({.hello = hello, .request = std::pair(from, request.request_id())}, fits);
  }
  if (outcome_) {
    effects_.messages.push_back({from, VerdictOf(*outcome_)});
    return;
  }
  const bool is_new = nodes_.Find(hello.node().incarnation()) == nullptr;
  const Entry& node = nodes_.Connect(from, request, now);
  if (is_new && nodes_.IsInitial(node)) start_up_.NoteProgress(now);
  if (running()) {
    Gathers(now) ? WelcomeAll() : Settle(/*changed=*/false, now);
  } else if (recovery_) {
    if (recovery_->HeardAll(nodes_)) Recover(now);
  } else if (CanStart(config_, nodes_)) {
    Start(now);
  }
  if (const Entry* kept = nodes_.Find(from); kept != nullptr && kept->request) {
    proto::Control waiting;
    waiting.mutable_waiting();
    effects_.messages.push_back({from, waiting});
  }
}

absl::Status Coordinator::CheckHello(const proto::Hello& hello, Instant now) {
  KV_RETURN_IF_ERROR(CheckAgrees(config_, hello));
  if (outcome_) return absl::OkStatus();
  const bool known = nodes_.Find(hello.node().incarnation()) != nullptr;
  // A reader can outlive its job, so its memory is not to be trusted.
  if (static_cast<Role>(hello.role()) == Role::kReader) {
    return known ? absl::OkStatus() : CheckRoomForReader(config_, nodes_);
  }
  const proto::Welcome& memory = hello.memory();
  if (running()) {
    return !memory.has_map() || memory.map().job_id() == map_.job_id() ? absl::OkStatus()
                                                                       : OfAnotherJob();
  }
  if (!memory.has_map()) {
    return known || recovery_ ? absl::OkStatus() : CheckMayWait(config_, nodes_, hello);
  }
  if (memory.map().workers_size() != config_.num_workers ||
      memory.map().initial_servers() != config_.num_servers) {
    return OfAnotherJob();
  }
  if (!recovery_ || recovery_->IsSupersededBy(memory.map())) {
    KV_RETURN_IF_ERROR(JobMap::FromProto(memory.map()).status());
    AbandonRecovery();
    recovery_.emplace(now);
  }
  KV_RETURN_IF_ERROR(recovery_->Hear(hello.node().incarnation(), memory.map()));
  recovery_->set_pass(memory.pass());
  for (const proto::Barrier& barrier : memory.barriers()) barriers_.Recall(barrier);
  return absl::OkStatus();
}

void Coordinator::Refuse(const Entry& entry, const absl::Status& why) {
  effects_.warnings.push_back(absl::StrFormat("refused %s: %s", entry.Name(), why.message()));
  effects_.messages.push_back({entry.request->first, ReplyTo(entry.request->second, why)});
}

void Coordinator::Start(Instant now) {
  map_.set_job_id(job_id_);
  map_.set_replicas(config_.replicas.value_or(2));
  map_.set_on_worker_death(
      static_cast<std::uint32_t>(config_.on_worker_death.value_or(WorkerPolicy::kFail)));
  AssignInitialSlots(config_, nodes_, map_);
  int most_lanes = kMostLanes;
  for (const Entry& node : nodes_.entries()) {
    if (node.slot) most_lanes = std::min(most_lanes, node.hello.most_lanes());
  }
  map_.set_lanes(LanesFor(map_, most_lanes));
  DealShards(map_, config_.tuning.num_shards, config_.num_servers);
  isolation_.NoteProgress(now);
  Publish(now);
  WelcomeAll();
  Settle(/*changed=*/false, now);
}

// Nothing tells a restarted scheduler from a new job's, which the survivors of an earlier job dial
// too. So unless the job can plainly go on, this one gives a new job's nodes time to come.
void Coordinator::ContinueRecovery(Instant now) {
  if (recovery_->HeardAll(nodes_)) return Recover(now);
  if (StartNewJobInstead(now) || recovery_->waited(now) <= config_.heartbeat_timeout) return;
  const std::optional<std::string> doubt = recovery_->FindDoubt(nodes_);
  const Duration limit = std::min(config_.timeout / 2, kLongestDoubt);
  const ProgressTimer::Action verdict =
      recovery_->timer().Check(now, limit, config_.heartbeat_timeout);
  if (!doubt || verdict == ProgressTimer::Action::kGiveUp) return Recover(now);
  if (verdict != ProgressTimer::Action::kWarn) return;
  effects_.warnings.push_back(absl::StrFormat(
      "nodes of a job that had this address have come, but %s. Waiting up to %s for the rest of "
      "that job, or for all the nodes of a new one.",
      *doubt, FormatSeconds(limit)));
  proto::Control waiting;
  waiting.mutable_waiting()->set_missing(effects_.warnings.back());
  Broadcast(waiting);
}

// Replacements are never a whole job: one that has lost every worker with its scheduler is over.
bool Coordinator::StartNewJobInstead(Instant now) {
  NodeTable pending(config_);
  std::vector<std::pair<const Entry*, absl::Status>> misfits;
  for (const Entry& node : nodes_.entries()) {
    if (node.returning || node.role() == Role::kReader) continue;
    const absl::Status fits =
        recovery_->HasSlotFor(node) ? OfAnotherJob() : CheckMayWait(config_, pending, node.hello);
    if (!fits.ok() || node.peers.empty()) {
      misfits.emplace_back(&node, fits);
      continue;
    }
    proto::Control request;
    *request.mutable_hello() = node.hello;
    pending.Connect(*node.peers.begin(), request, now);
  }
  if (!CanStart(config_, pending)) return false;
  for (const auto& [node, why] : misfits) {
    if (!why.ok()) Refuse(*node, why);
    nodes_.Remove(*node);
  }
  AbandonRecovery();
  Start(now);
  return true;
}

void Coordinator::AbandonRecovery() {
  if (!std::exchange(recovery_, std::nullopt)) return;
  barriers_.ForgetRecalled();
  for (auto it = nodes_.entries().begin(); it != nodes_.entries().end();) {
    const Entry& node = *it++;
    if (!node.returning || node.role() == Role::kReader) continue;
    Refuse(node, OfAnotherJob());
    nodes_.Remove(node);
  }
}

void Coordinator::Recover(Instant now) {
  const Recovery recovery = *std::exchange(recovery_, std::nullopt);
  if (recovery.failure()) return End(*recovery.failure(), now);
  absl::Status recoverable = recovery.CheckLineage();
  recoverable.Update(recovery.CheckBarriersAreKnown(nodes_));
  if (!recoverable.ok()) return End({std::move(recoverable)}, now);
  pass_ = recovery.pass();
  map_ = recovery.newest();
  *map_.mutable_recovered_from() = map_.version();
  term_ = std::max(term_, map_.version().term() + 1);
  effects_.notices.push_back(absl::StrFormat("recovered the job from its nodes in %s, at map %d",
                                             FormatMilliseconds(recovery.waited(now)),
                                             map_.version().number()));
  std::vector<Death> deaths;
  for (const Role role : {Role::kServer, Role::kWorker}) {
    const auto& slots = role == Role::kWorker ? map_.workers() : map_.servers();
    for (int index = 0; index < slots.size(); ++index) {
      if (!IsLive(slots[index])) continue;
      if (Entry* node = nodes_.Find(slots[index].node().incarnation())) {
        if (node->role() != role || node->slot)
          return End({absl::InternalError("the nodes' map of the job is malformed")}, now);
        node->slot = index;
        node->rank = slots[index].rank();
      } else {
        may_be_closing_ |= SaidGoodbye(nodes_, slots[index].node().incarnation());
        deaths.push_back({role, index, "has not come back to the restarted scheduler",
                          "Look at its log", recovery.waited(now)});
        if (const auto steps = StepsAtGoodbye(nodes_, slots[index].node().incarnation()))
          barriers_.step_counts().NoteClosed(index, *steps);
      }
    }
  }
  isolation_.NoteProgress(now);
  moving_ = true;
  repair_log_.NoteChange(now);
  HandleDeaths(deaths, now);
}

void Coordinator::Settle(bool changed, Instant now) {
  if (outcome_) return;
  if (changed) Publish(now);
  // Without the dead, a call may be over, and that lets new workers in.
  ReleaseBarriers(now);
  if (outcome_) return;
  AdmitNewcomers(now);
  WelcomeAll();
  AnswerDrains();

  if (HasWorkers()) return;
  if (std::ranges::count(map_.workers(), proto::NodeSlot::LEFT, &proto::NodeSlot::state) > 0)
    return End({}, now);
  const proto::NodeSlot& last =
      *std::ranges::max_element(map_.workers(), {}, &proto::NodeSlot::since);
  End({absl::UnavailableError(absl::StrFormat(
           "every worker has died, and %s was the last. Look at their logs, and restart the job.",
           Describe(Role::kWorker, last))),
       NodeId{Role::kWorker, last.rank()}},
      now);
}

void Coordinator::ReleaseBarriers(Instant now) {
  if (auto failure = barriers_.Release()) End(*std::move(failure), now);
  sizes_are_stale_ |= barriers_.LoadIsUnfinished();
}

bool Coordinator::HasWorkers() {
  const bool waits = static_cast<WorkerPolicy>(map_.on_worker_death()) == WorkerPolicy::kWait;
  return remaining_worker_.IsAmong(map_.workers(), [&](const proto::NodeSlot& slot) {
    return slot.state() == proto::NodeSlot::PRESENT ||
           (waits && slot.state() == proto::NodeSlot::DEAD);
  });
}

void Coordinator::AdmitNewcomers(Instant now) {
  bool admitted = false;
  for (auto it = nodes_.entries().begin(); it != nodes_.entries().end();) {
    Entry& node = *it++;
    if (node.slot || node.returning || node.role() == Role::kReader) continue;
    absl::StatusOr<std::optional<int>> rank = FindRank(map_, nodes_, node);
    if (rank.ok() && *rank && node.role() == Role::kServer) {
      const absl::Status fits =
          CheckLargeEnough(map_, node.hello.node(), **rank, WithReports(loads_at_loss_));
      if (!fits.ok()) rank = fits;
    }
    if (!rank.ok()) {
      Refuse(node, rank.status());
      nodes_.Remove(node);
    } else if (*rank && (node.role() == Role::kServer || !barriers_.CallIsOpen())) {
      AssignSlot(node, **rank, map_);
      effects_.notices.push_back(node.Name() + " has joined the running job");
      admitted = true;
      if (node.role() == Role::kWorker) continue;
      moving_ = true;
      repair_log_.NoteChange(now);
    }
  }
  if (admitted) Publish(now);
}

void Coordinator::WelcomeAll() {
  for (auto it = nodes_.entries().begin(); it != nodes_.entries().end();) {
    Entry& node = *it++;
    const bool belongs = node.slot || node.role() == Role::kReader;
    if (!node.request || (!belongs && !node.returning)) continue;
    const auto [peer, request] = *std::exchange(node.request, std::nullopt);
    proto::Control reply = ReplyTo(request);
    if (node.role() != Role::kReader) barriers_.AddLastTo(*reply.mutable_welcome());
    effects_.messages.push_back({peer, std::move(reply), welcome_});
    // The map tells it that it is out.
    if (!belongs) nodes_.Remove(node);
  }
}

void Coordinator::Publish(Instant now) {
  *map_.mutable_version() = ToProto(MapVersion{term_, map_.version().number() + 1});
  stale_ = false;
  gather_until_ = now + std::ssize(nodes_.entries()) / 100 * kGatherPerHundredNodes;
  proto::Control message;
  *message.mutable_welcome()->mutable_map() = map_;
  *message.mutable_welcome()->mutable_pass() = pass_;
  welcome_ = Envelope::Share(message);
  *message.mutable_map() = map_;
  Broadcast(message);
}

bool Coordinator::Gathers(Instant now) {
  if (now >= gather_until_) return false;
  next_deadline_ = std::min(next_deadline_, gather_until_);
  return true;
}

void Coordinator::OnHeartbeat(Entry& node, Peer from, const proto::Heartbeat& heartbeat,
                              Instant now) {
  proto::Control echo;
  echo.mutable_heartbeat();
  effects_.messages.push_back({from, echo});
  if (node.slot && heartbeat.progress() != node.map_ack.progress())
    barriers_.NoteProgress(node.id(), now);
  if (node.slot && node.role() == Role::kWorker)
    barriers_.step_counts().NoteSteps(node.rank, heartbeat.steps());
  const bool notices = FromProto(heartbeat.settled()) != FromProto(node.map_ack.settled()) ||
                       FromProto(heartbeat.adopted()) != FromProto(node.map_ack.adopted());
  node.map_ack = heartbeat;
  if (notices && running()) MoveOn(now);
}

void Coordinator::OnGoodbye(const Entry& node, Peer from, const proto::Control& request,
                            Instant now) {
  map_.mutable_workers(node.rank)->set_state(proto::NodeSlot::LEFT);
  barriers_.step_counts().NoteClosed(node.rank, request.goodbye().steps());
  const std::size_t reply = effects_.messages.size();
  effects_.messages.push_back({from, ReplyTo(request.request_id())});
  // A server that came later has not heard it. Many workers leave at once, so that can wait a tick.
  const auto& servers = map_.servers();  // In the order that they came.
  const auto newest = std::find_if(servers.rbegin(), servers.rend(), IsLive);
  stale_ |= newest != servers.rend() && newest->since() > request.goodbye().told().number();
  ReleaseBarriers(now);
  // A worker that has said goodbye ignores the verdict, so the reply has to tell it.
  if (outcome_) *effects_.messages[reply].own.mutable_failure() = ToProto(*outcome_);
  if (!HasWorkers()) Settle(/*changed=*/false, now);
}

void Coordinator::OnLost(Peer peer, const std::string& reason, Instant now) {
  nodes_.Disconnect(peer, reason, now);
  next_deadline_ = std::min(next_deadline_, now + kTimeToRedial);
}

void Coordinator::OnTick(Instant now) {
  next_deadline_ = Instant::max();
  if (outcome_ || Gathers(now)) return;
  CheckNodes(now);
  if (outcome_) return;
  if (running()) {
    ResolveUnreachable(now);
    Settle(/*changed=*/stale_, now);
    RetryMove(now);
    CheckVacancies(now);
    if (auto stall = barriers_.CheckStalls(config_.timeout, now)) End(*std::move(stall), now);
  } else if (!recovery_) {
    CheckStartUp(now);
  } else {
    ContinueRecovery(now);
  }
}

void Coordinator::CheckStartUp(Instant now) {
  const ProgressTimer::Action verdict =
      start_up_.Check(now, config_.timeout, ProgressTimer::kQuietWhileNodesLoad);
  if (verdict == ProgressTimer::Action::kGiveUp) {
    End({absl::DeadlineExceededError(absl::StrFormat(
            "the job did not start in %s: %s. Start the missing nodes with the same DMLC_* "
            "variables, or raise KVSTORE_TIMEOUT.",
            FormatSeconds(config_.timeout), DescribeMissing(config_, nodes_)))},
        now);
  } else if (verdict == ProgressTimer::Action::kWarn) {
    effects_.warnings.push_back("waiting to start: " + DescribeMissing(config_, nodes_));
    proto::Control waiting;
    waiting.mutable_waiting()->set_missing(effects_.warnings.back());
    Broadcast(waiting);
  }
}

void Coordinator::End(Failure outcome, Instant now) {
  if (outcome_) return;
  const proto::Control verdict = VerdictOf(outcome);
  Broadcast(verdict);
  // They would wake up to find nobody, and take the job for one in trouble.
  for (const Peer peer : nodes_.lapsed()) effects_.messages.push_back({peer, verdict});
  outcome_ = std::move(outcome);
  exit_by_ = now + kTimeToHangUp;
}

void Coordinator::Broadcast(const proto::Control& message) {
  const Envelope::Shared encoded = Envelope::Share(message);
  for (const Entry& node : nodes_.entries()) {
    // Its welcome will bring the map.
    if (message.has_map() && node.request) continue;
    for (const Peer peer : node.peers) effects_.messages.push_back({peer, {}, encoded});
  }
}

bool Coordinator::MayExit(Instant now) const {
  if (!outcome_) return false;
  // After a failed start, nodes that are still on their way should learn of it too.
  return now >= exit_by_ || (running() && !may_be_closing_ && nodes_.AllHaveHungUp());
}

}  // namespace kvstore
