#include "scheduler/coordinator.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "protocol/placement.h"

namespace kvstore {
namespace {

// Closing a socket drops what it has not sent, so the scheduler lets the nodes hang up first.
constexpr Duration kTimeToHangUp = std::chrono::seconds(2);

bool InGroup(std::uint32_t group, Role role) {
  return (group & static_cast<std::uint32_t>(role)) != 0;
}

}  // namespace

Coordinator::Coordinator(const Config& config, std::uint64_t job_id, Instant now)
    : config_(config), job_id_(job_id), roster_(config), start_up_(now) {}

absl::Status Coordinator::OnMessage(Peer from, const proto::Control& message, Instant now) {
  Roster::Entry* node = roster_.Find(from);
  if (node == nullptr) {
    if (!message.has_hello() || message.request_id() == 0) {
      return absl::InvalidArgumentError("its sender has not joined");
    }
    OnHello(from, message, now);
    return absl::OkStatus();
  }
  if (outcome_ || node->departed) return absl::OkStatus();
  node->last_heard = now;
  if (message.has_heartbeat()) {
    OnHeartbeat(*node, message, now);
  } else if (message.has_failure()) {
    End(FromProto(message.failure()), now);
  } else if (message.has_barrier() && started_) {
    return OnBarrier(*node, message, now);
  } else if (message.has_goodbye() && started_ && node->id.role == Role::kWorker) {
    OnGoodbye(*node, message, now);
  } else {
    return absl::InvalidArgumentError("the scheduler does not expect it from " + node->Name());
  }
  return absl::OkStatus();
}

void Coordinator::OnHello(Peer from, const proto::Control& request, Instant now) {
  const bool failed = outcome_ && !outcome_->status.ok();
  const absl::Status admitted = failed ? outcome_->status : roster_.Admit(from, request, now);
  if (!admitted.ok()) {
    const proto::Hello& hello = request.hello();
    const Roster::Entry stranger{.id = {static_cast<Role>(hello.role()), -1}, .node = hello.node()};
    effects_.warnings.push_back(
        absl::StrFormat("refused %s: %s", stranger.Name(), admitted.message()));
    effects_.messages.emplace_back(from, ReplyTo(request.request_id(), admitted));
    return;
  }
  connected_.insert(from);
  start_up_.NoteProgress(now);
  if (roster_.complete()) return Start();
  proto::Control welcome;
  welcome.mutable_waiting();
  effects_.messages.emplace_back(from, welcome);
}

void Coordinator::Start() {
  started_ = true;
  roster_.AssignRanks();
  proto::Job job;
  job.set_id(job_id_);
  job.set_store_type(roster_.store_type());
  *job.mutable_shard_map() = ShardMap::Even(config_.num_servers).ToProto();
  for (int rank = 0; rank < config_.num_servers; ++rank) job.add_servers();
  for (const Roster::Entry& entry : roster_.entries()) {
    if (entry.id.role == Role::kServer) *job.mutable_servers(entry.id.rank) = entry.node;
  }
  for (const Roster::Entry& entry : roster_.entries()) {
    proto::Control reply = ReplyTo(entry.hello);
    job.set_rank(entry.id.rank);
    *reply.mutable_job() = job;
    effects_.messages.emplace_back(entry.peer, std::move(reply));
  }
}

void Coordinator::OnHeartbeat(Roster::Entry& node, const proto::Control& message, Instant now) {
  effects_.messages.emplace_back(node.peer, message);
  const std::uint64_t progress = message.heartbeat().progress();
  if (std::exchange(node.progress, progress) == progress) return;
  for (auto& [group, barrier] : barriers_) {
    if (InGroup(group, node.id.role) && !barrier.arrivals.contains(node.id)) {
      barrier.patience.NoteProgress(now);
    }
  }
}

absl::Status Coordinator::OnBarrier(const Roster::Entry& node, const proto::Control& request,
                                    Instant now) {
  const std::uint32_t group = request.barrier().group();
  if (!InGroup(group, node.id.role)) return absl::InvalidArgumentError("it is for another group");
  Barrier& barrier = barriers_[group];
  barrier.arrivals[node.id] = {node.peer, request.request_id(), request.barrier().tag()};
  barrier.patience.NoteProgress(now);
  ReleaseCompleteBarriers();
  return absl::OkStatus();
}

void Coordinator::OnGoodbye(Roster::Entry& node, const proto::Control& request, Instant now) {
  node.departed = true;
  departed_workers_.push_back(node.id.rank);
  effects_.messages.emplace_back(node.peer, ReplyTo(request.request_id()));
  ReleaseCompleteBarriers();
  if (std::ssize(departed_workers_) == config_.num_workers) End({}, now);
}

void Coordinator::ReleaseCompleteBarriers() {
  std::erase_if(barriers_, [this](const auto& item) {
    const auto& [group, barrier] = item;
    const auto workers = config_.num_workers - std::ssize(departed_workers_);
    const auto expected = (InGroup(group, Role::kWorker) ? workers : 0) +
                          (InGroup(group, Role::kServer) ? config_.num_servers : 0);
    if (std::ssize(barrier.arrivals) < expected) return false;

    proto::Meeting meeting;
    meeting.mutable_departed_workers()->Add(departed_workers_.begin(), departed_workers_.end());
    std::set<std::string> tags;
    for (const auto& [id, arrival] : barrier.arrivals) {
      if (!tags.insert(arrival.tag).second) continue;
      proto::Meeting::Call& call = *meeting.add_calls();
      call.set_tag(arrival.tag);
      *call.mutable_first_caller() = ToProto(id);
    }
    for (const auto& [id, arrival] : barrier.arrivals) {
      proto::Control reply = ReplyTo(arrival.request);
      *reply.mutable_meeting() = meeting;
      effects_.messages.emplace_back(arrival.peer, std::move(reply));
    }
    return true;
  });
}

void Coordinator::OnLost(Peer peer, const std::string& reason, Instant now) {
  connected_.erase(peer);
  const Roster::Entry* node = roster_.Find(peer);
  if (node == nullptr || node->departed) return;
  const char* also = node->id.role == Role::kWorker ? ", or exited without closing its store" : "";
  Blame(*node,
        absl::StrFormat("is gone (%s): it crashed or was killed%s. Look at its log, and restart "
                        "the job.",
                        reason, also),
        now);
}

void Coordinator::OnTick(Instant now) {
  if (outcome_) return;
  CheckHeartbeats(now);
  if (!started_) CheckStartUp(now);
  CheckBarriers(now);
}

void Coordinator::CheckStartUp(Instant now) {
  const Patience::Verdict verdict =
      start_up_.Check(now, config_.timeout, Patience::kQuietAtStartUp);
  if (verdict == Patience::Verdict::kGiveUp) {
    End({absl::DeadlineExceededError(absl::StrFormat(
            "the job did not start in %s: %s. Start the missing nodes with the same DMLC_* "
            "variables, or raise KVSTORE_TIMEOUT.",
            FormatSeconds(config_.timeout), roster_.DescribeMissing()))},
        now);
  } else if (verdict == Patience::Verdict::kWarn) {
    effects_.warnings.push_back("waiting to start: " + roster_.DescribeMissing());
    proto::Control waiting;
    waiting.mutable_waiting()->set_missing(effects_.warnings.back());
    Broadcast(waiting);
  }
}

void Coordinator::CheckHeartbeats(Instant now) {
  for (const Roster::Entry& node : roster_.entries()) {
    if (node.departed || now - node.last_heard <= node.heartbeat_timeout) continue;
    Blame(node,
          absl::StrFormat("has sent no heartbeat for %s: it is frozen or cut off. Look at its "
                          "host, or raise KVSTORE_HEARTBEAT_TIMEOUT.",
                          FormatSeconds(now - node.last_heard)),
          now);
    connected_.erase(node.peer);
  }
}

void Coordinator::CheckBarriers(Instant now) {
  for (auto& [group, barrier] : barriers_) {
    const Patience::Verdict verdict =
        barrier.patience.Check(now, config_.timeout, Patience::kQuietInTraining);
    if (verdict == Patience::Verdict::kKeepWaiting) continue;
    std::map<Role, std::vector<int>> absent;
    for (const Roster::Entry& node : roster_.entries()) {
      if (InGroup(group, node.id.role) && !node.departed && !barrier.arrivals.contains(node.id)) {
        absent[node.id.role].push_back(node.id.rank);
      }
    }
    std::vector<std::string> names;
    for (auto& [role, ranks] : absent) {
      std::sort(ranks.begin(), ranks.end());
      names.push_back(DescribeRanks(role, ranks));
    }
    const auto& [caller, arrival] = *barrier.arrivals.begin();
    const std::string message = absl::StrFormat(
        "%s of %s has waited %s for %s, alive but moving no data. Make every worker reach this "
        "call, or raise KVSTORE_TIMEOUT.",
        arrival.tag, Describe(caller), FormatSeconds(barrier.patience.waited(now)),
        absl::StrJoin(names, " and "));
    if (verdict == Patience::Verdict::kWarn) {
      effects_.warnings.push_back(message);
    } else {
      const auto& [role, ranks] = *absent.begin();
      End({absl::DeadlineExceededError(message), NodeId{role, ranks.front()}}, now);
    }
  }
}

void Coordinator::Blame(const Roster::Entry& node, const std::string& what_happened, Instant now) {
  End({absl::UnavailableError(node.Name() + " " + what_happened),
       node.id.rank >= 0 ? std::optional(node.id) : std::nullopt},
      now);
}

void Coordinator::End(Failure outcome, Instant now) {
  if (outcome_) return;
  proto::Control verdict;
  if (outcome.status.ok()) {
    verdict.mutable_job_done();
  } else {
    *verdict.mutable_failure() = ToProto(outcome);
  }
  Broadcast(verdict);
  outcome_ = std::move(outcome);
  exit_by_ = now + kTimeToHangUp;
}

void Coordinator::Broadcast(const proto::Control& message) {
  for (const Roster::Entry& node : roster_.entries()) {
    if (!node.departed) effects_.messages.emplace_back(node.peer, message);
  }
}

bool Coordinator::MayExit(Instant now) const {
  // After a failed start, nodes that are still on their way should learn of it too.
  return outcome_ && ((started_ && connected_.empty()) || now >= exit_by_);
}

}  // namespace kvstore
