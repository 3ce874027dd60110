#include "compat/ps/director.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "compat/ps/directory.h"
#include "scheduler/admission.h"
#include "scheduler/coordinator.h"

namespace kvstore::pslite {
namespace {

// Closing a socket drops what it has not sent, so the scheduler lets the nodes hang up first.
constexpr Duration kTimeToHangUp = std::chrono::seconds(2);
// A latecomer is most likely a dead node's replacement, and should hear of that death.
constexpr Duration kLatecomersWait = 3 * Coordinator::kTimeToRedial;

proto::Control VerdictOf(const Failure& outcome) {
  proto::Control verdict;
  if (outcome.status.ok()) {
    verdict.mutable_job_done();
  } else {
    *verdict.mutable_failure() = ToProto(outcome);
  }
  return verdict;
}

absl::Status TooLate(Role role) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "the job has all its %ss, and in a ps-lite program none can take another's place, because it "
      "would lack that one's state. Start fewer, or restart the whole job.%s",
      NameOf(role),
      role == Role::kWorker ? " Each call of Start counts toward DMLC_NUM_WORKER." : ""));
}

}  // namespace

Director::Director(const Config& config, std::uint64_t job_id, proto::Pass pass,
                   std::uint64_t own_incarnation, Instant now)
    : config_(config),
      pass_(std::move(pass)),
      own_incarnation_(own_incarnation),
      nodes_(config),
      timer_(now) {
  map_.set_job_id(job_id);
}

absl::Status Director::OnMessage(Peer from, const proto::Control& message, Instant now) {
  Entry* node = nodes_.Find(from);
  if (node == nullptr && message.has_hello() && message.request_id() != 0) {
    OnHello(from, message, now);
    return absl::OkStatus();
  }
  if (message.has_status()) {
    const absl::Status none = absl::FailedPreconditionError(
        "the job is a ps-lite program's, which keeps no status. Look at the nodes' logs.");
    effects_.messages.push_back({from, ReplyTo(message.request_id(), none)});
    return absl::OkStatus();
  }
  // A node that has been refused or given up on does not know it at once.
  if (outcome_ || (node == nullptr && message.has_heartbeat())) return absl::OkStatus();
  if (node == nullptr) return absl::InvalidArgumentError("its sender is not in the job");
  node->last_heard = now;

  if (message.has_heartbeat()) {
    proto::Control echo;
    echo.mutable_heartbeat();
    effects_.messages.push_back({from, echo});
    if (node->slot && message.heartbeat().progress() != node->map_ack.progress()) {
      barriers_.NoteProgress(IdOf(node->id()), now);
      timer_.NoteProgress(now);
    }
    node->map_ack = message.heartbeat();
  } else if (message.has_failure() && node->slot) {
    End(FromProto(message.failure()), now);
  } else if (message.has_barrier_request() && node->slot) {
    return barriers_.Arrive(IdOf(node->id()), from, message, now);
  } else if (message.has_goodbye() && node->slot) {
    effects_.messages.push_back({from, ReplyTo(message.request_id())});
    OnGoodbye(*node, now);
  } else {
    return absl::InvalidArgumentError("the scheduler does not expect it from " + node->Name());
  }
  return absl::OkStatus();
}

void Director::OnHello(Peer from, proto::Control request, Instant now) {
  proto::Hello& hello = *request.mutable_hello();
  const bool is_new = nodes_.Find(hello.node().incarnation()) == nullptr;
  // It has called Start again, and will dial until the next job's scheduler answers.
  if (is_new && HasLeft(hello.node())) return;
  if (hello.node().incarnation() == own_incarnation_) {
    hello.set_role(static_cast<std::uint32_t>(Role::kScheduler));
  } else if (const absl::Status fits = CheckHello(hello); !fits.ok()) {
    return Refuse(from, request.request_id(), fits);
  }
  if (outcome_) {
    effects_.messages.push_back({from, VerdictOf(*outcome_)});
    return;
  }
  Entry& node = nodes_.Connect(from, request, now);
  if (is_new) timer_.NoteProgress(now);
  if (node.slot) return Welcome(node);
  if (!running() && nodes_.Find(own_incarnation_) != nullptr && CanStart(config_, nodes_))
    return Start();
  proto::Control waiting;
  waiting.mutable_waiting();
  effects_.messages.push_back({from, waiting});
}

absl::Status Director::CheckHello(const proto::Hello& hello) {
  const auto role = static_cast<Role>(hello.role());
  if (hello.store_type() != kNodeType || role == Role::kReader) {
    return absl::FailedPreconditionError(
        "the job is a ps-lite program's, and this process is not. Run that program in every role.");
  }
  KV_RETURN_IF_ERROR(CheckAgrees(config_, hello));
  if (hello.memory().has_map() && hello.memory().map().job_id() != map_.job_id()) {
    return absl::UnavailableError(
        "the scheduler that started its job has died, and in a ps-lite program no other can take "
        "that one's place. Look at its log, and restart the whole job.");
  }
  if (running() || nodes_.Find(hello.node().incarnation()) != nullptr) return absl::OkStatus();
  const int declared = role == Role::kWorker ? config_.num_workers : config_.num_servers;
  if (nodes_.CountInitialNodes(role) == declared || hello.rank() >= declared) return TooLate(role);
  return CheckMayWait(config_, nodes_, hello);
}

bool Director::HasLeft(const proto::Node& process) const {
  const auto was_its = [&](const proto::NodeSlot& slot) {
    return !IsLive(slot) && slot.node().pid() == process.pid() &&
           slot.node().host() == process.host();
  };
  return std::ranges::any_of(map_.workers(), was_its) ||
         std::ranges::any_of(map_.servers(), was_its);
}

void Director::Refuse(Peer peer, std::uint64_t request, const absl::Status& why) {
  effects_.warnings.push_back(absl::StrFormat("refused a node: %s", why.message()));
  effects_.messages.push_back({peer, ReplyTo(request, why)});
}

void Director::Start() {
  AssignInitialSlots(config_, nodes_, map_);
  AssignSlot(*nodes_.Find(own_incarnation_), config_.num_servers, map_);
  present_ = map_.workers_size() + map_.servers_size();
  map_.set_store_type(kJobType);
  map_.set_lanes(1);
  // A SchedulerClient takes only a map with a shard on a live server, so there is a seat that never
  // leaves.
  map_.add_primary(map_.servers_size());
  map_.add_servers();
  map_.set_initial_servers(1);
  map_.add_backup(kNoServer);
  map_.add_joining(kNoServer);
  map_.mutable_version()->set_number(1);
  proto::Control welcome;
  *welcome.mutable_welcome()->mutable_map() = map_;
  *welcome.mutable_welcome()->mutable_pass() = pass_;
  const Envelope::Shared shared = Envelope::Share(welcome);
  for (Entry& node : nodes_.entries()) {
    const auto [peer, request] = *std::exchange(node.request, std::nullopt);
    effects_.messages.push_back({peer, ReplyTo(request), shared});
  }
}

void Director::Welcome(Entry& node) {
  const auto [peer, request] = *std::exchange(node.request, std::nullopt);
  proto::Control reply = ReplyTo(request);
  *reply.mutable_welcome()->mutable_map() = map_;
  *reply.mutable_welcome()->mutable_pass() = pass_;
  effects_.messages.push_back({peer, std::move(reply)});
}

void Director::OnGoodbye(const Entry& node, Instant now) {
  proto::NodeSlot& slot = SlotOf(node);
  if (!IsLive(slot)) return;
  slot.set_state(proto::NodeSlot::LEFT);
  barriers_.NoteDeparture(IdOf(node.id()));
  timer_.NoteProgress(now);
  stale_ = true;
  if (--present_ == 0) End({}, now);
}

void Director::OnLost(Peer peer, const std::string& reason, Instant now) {
  nodes_.Disconnect(peer, reason, now);
}

void Director::OnTick(Instant now) {
  if (!outcome_) CheckNodes(now);
  if (outcome_) return;
  if (!running()) return CheckStartUp(now);
  if (std::optional<Failure> stall = barriers_.Check(now)) return End(*std::move(stall), now);
  if (!std::exchange(stale_, false)) return CheckEnding(now);
  map_.mutable_version()->set_number(map_.version().number() + 1);
  proto::Control message;
  *message.mutable_map() = map_;
  Broadcast(message);
}

void Director::CheckStartUp(Instant now) {
  const ProgressTimer::Action verdict =
      timer_.Check(now, config_.timeout, ProgressTimer::kQuietAtStartUp);
  if (verdict == ProgressTimer::Action::kGiveUp) {
    End({absl::DeadlineExceededError(absl::StrFormat(
            "the job did not start in %s: %s. Make the missing nodes call ps::Start with the same "
            "DMLC_* variables, or raise KVSTORE_TIMEOUT.",
            FormatSeconds(config_.timeout), DescribeMissing(config_, nodes_)))},
        now);
  } else if (verdict == ProgressTimer::Action::kWarn) {
    effects_.warnings.push_back("waiting to start: " + DescribeMissing(config_, nodes_));
    proto::Control waiting;
    waiting.mutable_waiting()->set_missing(effects_.warnings.back());
    Broadcast(waiting);
  }
}

// Servers that wait for a command to stop would wait for ever.
void Director::CheckEnding(Instant now) {
  if (std::ranges::any_of(map_.workers(), IsLive)) return;
  const ProgressTimer::Action verdict =
      timer_.Check(now, config_.timeout, ProgressTimer::kQuietInTraining);
  if (verdict == ProgressTimer::Action::kKeepWaiting) return;
  std::vector<int> staying;
  for (const Entry& node : nodes_.entries()) {
    if (node.slot && IsLive(SlotOf(node))) staying.push_back(IdOf(node.id()));
  }
  const std::string message = absl::StrFormat(
      "the workers have left, and the job has waited %s for %s, alive but sending nothing. Make "
      "every node call Finalize, or raise KVSTORE_TIMEOUT.",
      FormatSeconds(timer_.waited(now)), NameOfNodes(staying));
  if (verdict == ProgressTimer::Action::kWarn) return effects_.warnings.push_back(message);
  End({absl::DeadlineExceededError(message), Culprit(std::ranges::max(staying))}, now);
}

void Director::CheckNodes(Instant now) {
  for (auto it = nodes_.entries().begin(); it != nodes_.entries().end();) {
    const Entry& node = *it++;
    if (running() && !node.slot) {
      if (now - node.arrived < kLatecomersWait) continue;
      Refuse(node.request->first, node.request->second, TooLate(node.role()));
      nodes_.Remove(node);
    } else if (const auto death =
                   running() && !IsLive(SlotOf(node)) ? std::nullopt : Diagnose(node, now)) {
      const bool ranked = node.rank >= 0 && node.role() != Role::kScheduler;
      End({absl::UnavailableError(*death), ranked ? std::optional(node.id()) : std::nullopt}, now);
      // It has the verdict in case it is only asleep, but it is not waited for.
      return nodes_.Remove(node);
    }
  }
}

std::optional<std::string> Director::Diagnose(const Entry& node, Instant now) const {
  const char* loss =
      running() && node.role() == Role::kServer
          ? " What its handlers kept is lost, since a ps-lite program's state is not "
            "replicated."
          : "";
  if (node.peers.empty()) {
    if (now - node.hung_up < Coordinator::kTimeToRedial) return std::nullopt;
    return absl::StrFormat(
        "%s is gone (%s): it crashed or was killed, or exited without calling Finalize.%s Look at "
        "its log, and restart the job.",
        node.Name(), node.hang_up_reason, loss);
  }
  if (now - node.last_heard <= node.heartbeat_timeout) return std::nullopt;
  return absl::StrFormat(
      "%s has sent no heartbeat for %s: it is frozen or cut off.%s Look at its host or raise "
      "KVSTORE_HEARTBEAT_TIMEOUT, and restart the job.",
      node.Name(), FormatSeconds(now - node.last_heard), loss);
}

void Director::End(Failure outcome, Instant now) {
  Broadcast(VerdictOf(outcome));
  outcome_ = std::move(outcome);
  exit_by_ = now + kTimeToHangUp;
}

void Director::Broadcast(const proto::Control& message) {
  const Envelope::Shared encoded = Envelope::Share(message);
  for (const Entry& node : nodes_.entries()) {
    for (const Peer peer : node.peers) effects_.messages.push_back({peer, {}, encoded});
  }
}

proto::NodeSlot& Director::SlotOf(const Entry& node) {
  return node.role() == Role::kWorker ? *map_.mutable_workers(*node.slot)
                                      : *map_.mutable_servers(*node.slot);
}

bool Director::MayExit(Instant now) const {
  // After a failed start, nodes that are still on their way should learn of it too.
  return outcome_ && (now >= exit_by_ || (running() && nodes_.AllHaveHungUp()));
}

}  // namespace kvstore::pslite
