// The half of Coordinator that deals with deaths, and moves shards.

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "scheduler/admission.h"
#include "scheduler/coordinator.h"
#include "scheduler/layout.h"

namespace kvstore {
namespace {

constexpr std::size_t kMostShardsInALine = 8;
constexpr Duration kBetweenMoveRetries = std::chrono::seconds(1);

std::string DescribeShards(std::vector<int> shards, int total) {
  const std::size_t count = shards.size();
  if (count > kMostShardsInALine) shards.erase(shards.begin() + kMostShardsInALine, shards.end());
  return absl::StrFormat("%d of the %d shards (%s%s)", count, total, absl::StrJoin(shards, ", "),
                         count > shards.size() ? ", ..." : "");
}

void Vacate(proto::NodeSlot& slot, proto::NodeSlot::State state, std::uint64_t map_number) {
  slot.set_state(state);
  slot.set_since(map_number + 1);
  proto::Node& node = *slot.mutable_node();
  node.clear_address();
  node.clear_shm_address();
  node.clear_updaters();
}

}  // namespace

void Coordinator::CheckNodes(Instant now) {
  const bool isolated = IsIsolated(now);
  std::vector<Death> deaths;
  for (auto it = nodes_.entries().begin(); it != nodes_.entries().end();) {
    Entry& node = *it++;
    if (node.slot && !IsLive(SlotOf(map_, node.role(), *node.slot))) continue;
    // When this scheduler hears nobody, the fault is probably its own.
    if (isolated) node.excused_until = now + node.heartbeat_timeout;
    const std::optional<Death> death = Diagnose(node, now);
    if (!death) continue;
    if (node.slot) {
      deaths.push_back(*death);
    } else if (running() || recovery_ || !nodes_.IsInitial(node)) {
      nodes_.Lapse(node);
    } else {
      End({absl::UnavailableError(absl::StrFormat("%s %s. %s, and restart the job.", node.Name(),
                                                  death->what_happened, death->remedy)),
           node.rank >= 0 ? std::optional(node.id()) : std::nullopt},
          now);
    }
  }
  if (!deaths.empty()) HandleDeaths(deaths, now);
}

bool Coordinator::IsIsolated(Instant now) {
  const auto connected = std::ranges::count_if(
      nodes_.entries(), [](const Entry& node) { return node.slot && !node.peers.empty(); });
  if (connected < 2 || isolation_.waited(now) < config_.heartbeat_timeout * 3 / 4) return false;
  const std::string message = absl::StrFormat(
      "the scheduler has heard from no node for %s: it is cut off, or they are all frozen. Look at "
      "its network.",
      FormatSeconds(isolation_.waited(now)));
  const ProgressTimer::Action verdict =
      isolation_.Check(now, config_.timeout, config_.heartbeat_timeout);
  if (verdict == ProgressTimer::Action::kWarn) effects_.warnings.push_back(message);
  if (verdict == ProgressTimer::Action::kGiveUp) End({absl::UnavailableError(message)}, now);
  return true;
}

std::optional<Coordinator::Death> Coordinator::Diagnose(const Entry& node, Instant now) {
  const int slot = node.slot.value_or(-1);
  if (node.peers.empty()) {
    if (now < node.hung_up + kTimeToRedial) {
      next_deadline_ = std::min(next_deadline_, node.hung_up + kTimeToRedial);
      return std::nullopt;
    }
    const char* also = node.role() == Role::kWorker ? ", or exited without closing its store" : "";
    return Death{
        node.role(), slot,
        absl::StrFormat("is gone (%s): it crashed or was killed%s", node.hang_up_reason, also),
        "Look at its log", now - node.hung_up};
  }
  const Duration silence = now - std::max(node.last_heard, node.excused_until);
  if (silence <= node.heartbeat_timeout) return std::nullopt;
  return Death{node.role(), slot,
               absl::StrFormat("has sent no heartbeat for %s: it is frozen or cut off",
                               FormatSeconds(silence)),
               "Look at its host, or raise KVSTORE_HEARTBEAT_TIMEOUT", silence};
}

// The nodes may be well, and only the network between them broken. The job goes on without one of
// them if it can.
void Coordinator::ResolveUnreachable(Instant now) {
  const std::optional<UnreachableReports::Case> heard = unreachable_.Take(map_, now);
  if (!heard) return;
  for (const auto [role, slot] : heard->suspects) {
    proto::JobMap trial = map_;
    const bool dispensable =
        role == Role::kServer
            ? DropServers(trial, {slot}, SettledServers()).lost.empty()
            : static_cast<WorkerPolicy>(map_.on_worker_death()) != WorkerPolicy::kFail;
    if (!dispensable) continue;
    effects_.warnings.push_back(heard->message);
    return HandleDeaths(
        {{role, slot, "is cut off from part of the job", "", config_.heartbeat_timeout}}, now);
  }
  const auto [role, slot] = heard->suspects.front();
  End({absl::UnavailableError(heard->message), NodeId{role, SlotOf(map_, role, slot).rank()}}, now);
}

bool Coordinator::WorkersHaveClosed() const {
  const bool shrinks = static_cast<WorkerPolicy>(map_.on_worker_death()) == WorkerPolicy::kShrink;
  bool any = false;
  for (const proto::NodeSlot& slot : map_.workers()) {
    if (shrinks && slot.state() == proto::NodeSlot::DEAD) continue;
    if (slot.state() != proto::NodeSlot::LEFT && !SaidGoodbye(nodes_, slot.node().incarnation()))
      return false;
    any = true;
  }
  return any;
}

void Coordinator::HandleDeaths(const std::vector<Death>& deaths, Instant now) {
  // Servers that have had every goodbye do not wait for a scheduler that is frozen or cut off.
  if (WorkersHaveClosed()) return End({}, now);
  std::vector<Death> servers;
  std::ranges::copy_if(deaths, std::back_inserter(servers),
                       [](const Death& death) { return death.role == Role::kServer; });
  if (!servers.empty()) HandleServerDeaths(servers, now);
  for (const Death& death : deaths) {
    if (death.role == Role::kWorker) HandleWorkerDeath(death, now);
  }
  // The dead get this map or the verdict too, in case they are only asleep.
  if (!outcome_) Publish(now);
  for (const Death& death : deaths) {
    const proto::NodeSlot& slot = SlotOf(map_, death.role, death.slot);
    barriers_.Withdraw({death.role, slot.rank()});
    if (const Entry* node = nodes_.Find(slot.node().incarnation())) nodes_.Remove(*node);
  }
  Settle(/*changed=*/false, now);
}

void Coordinator::HandleWorkerDeath(const Death& death, Instant now) {
  proto::NodeSlot& slot = *map_.mutable_workers(death.slot);
  if (SaidGoodbye(nodes_, slot.node().incarnation())) return slot.set_state(proto::NodeSlot::LEFT);
  const std::string notices = Describe(Role::kWorker, slot) + " " + death.what_happened;
  const auto policy = static_cast<WorkerPolicy>(map_.on_worker_death());
  if (policy == WorkerPolicy::kFail) {
    return End({absl::UnavailableError(
                    absl::StrFormat("%s. %s, and restart the job.", notices, death.remedy)),
                NodeId{Role::kWorker, death.slot}},
               now);
  }
  Vacate(slot, proto::NodeSlot::DEAD, map_.version().number());
  vacancies_.erase(death.slot);
  effects_.warnings.push_back(notices + (policy == WorkerPolicy::kWait
                                             ? ". The job waits for its replacement."
                                             : ". Rounds go on without it."));
}

void Coordinator::HandleServerDeaths(const std::vector<Death>& deaths, Instant now) {
  std::set<ServerId> dead;
  std::vector<std::string> stories;
  for (const Death& death : deaths) {
    dead.insert(death.slot);
    stories.push_back(Describe(Role::kServer, map_.servers(death.slot)) + " " +
                      death.what_happened);
  }
  loads_at_loss_ = WithReports(std::move(loads_at_loss_));
  const Promotion promotion = DropServers(map_, dead, SettledServers());
  if (!promotion.lost.empty()) {
    const bool single = map_.replicas() == 1 || map_.servers_size() == 1;
    return End(
        {absl::DataLossError(absl::StrFormat(
             "%s. No copy is left of %s. %s, and restart the job from a checkpoint%s.",
             absl::StrJoin(stories, "; and "), DescribeShards(promotion.lost, map_.primary_size()),
             deaths.front().remedy,
             single ? "; with two servers or more and KVSTORE_REPLICAS=2, a job survives this"
                    : "")),
         NodeId{Role::kServer, map_.servers(deaths.front().slot).rank()}},
        now);
  }
  for (std::size_t i = 0; i < deaths.size(); ++i) {
    Vacate(*map_.mutable_servers(deaths[i].slot), proto::NodeSlot::DEAD, map_.version().number());
    effects_.warnings.push_back(absl::StrFormat("%s. Detected in %s; failing over.", stories[i],
                                                FormatMilliseconds(deaths[i].detection)));
  }
  auto& slots = *map_.mutable_servers();
  if (std::ranges::count(slots, proto::NodeSlot::PRESENT, &proto::NodeSlot::state) == 0) {
    for (proto::NodeSlot& slot : slots) {
      if (IsLive(slot)) slot.set_state(proto::NodeSlot::PRESENT);
    }
  }
  moving_ = true;
  repair_log_.NoteLoss(promotion.promoted, now);
}

void Coordinator::CheckVacancies(Instant now) {
  if (static_cast<WorkerPolicy>(map_.on_worker_death()) != WorkerPolicy::kWait) return;
  for (const proto::NodeSlot& slot : map_.workers()) {
    if (slot.state() != proto::NodeSlot::DEAD) continue;
    ProgressTimer& timer = vacancies_.try_emplace(slot.rank(), now).first->second;
    const ProgressTimer::Action verdict =
        timer.Check(now, config_.timeout, ProgressTimer::kQuietWhileNodesLoad);
    if (verdict == ProgressTimer::Action::kKeepWaiting) continue;
    const std::string message = absl::StrFormat(
        "%s died %s ago, and nothing has taken its place. Start a worker with DMLC_WORKER_ID=%d, "
        "or raise KVSTORE_TIMEOUT.",
        Describe(Role::kWorker, slot), FormatSeconds(timer.waited(now)), slot.rank());
    if (verdict == ProgressTimer::Action::kGiveUp) {
      return End({absl::DeadlineExceededError(message), NodeId{Role::kWorker, slot.rank()}}, now);
    }
    effects_.warnings.push_back(message);
  }
}

std::set<ServerId> Coordinator::SettledServers() const {
  std::set<ServerId> settled;
  for (const auto& [key, node] : nodes_.Of(Role::kServer)) {
    if (node->slot && FromProto(node->map_ack.settled()) == FromProto(map_.version()))
      settled.insert(*node->slot);
  }
  return settled;
}

Loads Coordinator::WithReports(Loads loads) const {
  for (const auto& [key, node] : nodes_.Of(Role::kServer)) {
    if (node->slot) loads.Add(map_, *node->slot, node->map_ack.stats().memory());
  }
  return loads;
}

// Shards move only when every server has settled. So no server can miss that it was deposed and
// promoted again, and nothing that it sent as the primary is still on its way by then.
void Coordinator::MoveOn(Instant now) {
  MapVersion adopted = FromProto(map_.version());
  for (const auto& [key, node] : nodes_.Of(Role::kServer)) {
    if (node->slot) adopted = std::min(adopted, FromProto(node->map_ack.adopted()));
  }
  repair_log_.NoteAdopted(adopted, now);
  const auto unsettled = [&](const proto::NodeSlot& slot) {
    const Entry* node = nodes_.Find(slot.node().incarnation());
    return IsLive(slot) &&
           (node == nullptr || FromProto(node->map_ack.settled()) != FromProto(map_.version()));
  };
  if (!moving_ || unsettled_server_.IsAmong(map_.servers(), unsettled)) return;
  // Shards look smaller during a Load than they will be, so their copies might not fit afterwards.
  sizes_are_stale_ |= barriers_.LoadIsUnfinished();
  if (sizes_are_stale_) {
    sizes_are_stale_ = barriers_.LoadIsUnfinished();
    if (!sizes_are_stale_) Publish(now);
    return;
  }

  last_move_ = MoveShards(map_, WithReports({}));
  moving_ = last_move_.changed;
  next_move_retry_ = now + kBetweenMoveRetries;
  if (moving_) repair_log_.NoteChange(now);
  std::vector<ServerId> drained;
  for (const ServerId server : LiveServers(map_)) {
    proto::NodeSlot& slot = *map_.mutable_servers(server);
    if (slot.state() != proto::NodeSlot::DRAINING) continue;
    if (HoldsShards(map_, server)) {
      // The others have taken all that they can, and it gets that back.
      if (!last_move_.changed) slot.set_state(proto::NodeSlot::PRESENT);
      moving_ = true;
      continue;
    }
    effects_.notices.push_back(Describe(Role::kServer, slot) + " is drained, and leaves");
    Vacate(slot, proto::NodeSlot::LEFT, map_.version().number());
    drained.push_back(server);
  }
  repair_log_.NoteMove(/*at_goal=*/!moving_, last_move_, now);
  if (moving_ || !drained.empty()) Publish(now);
  for (const ServerId server : drained)
    nodes_.Remove(*nodes_.Find(map_.servers(server).node().incarnation()));
  Settle(/*changed=*/false, now);
}

void Coordinator::RetryMove(Instant now) {
  if (outcome_) return;
  if (!moving_ && last_move_.cramped && now >= next_move_retry_) {
    moving_ = true;
    MoveOn(now);
  } else if (moving_ && sizes_are_stale_) {
    MoveOn(now);
  }
}

void Coordinator::OnDrain(Peer from, const proto::Control& request, Instant now) {
  const int rank = request.drain().rank();
  std::optional<ServerId> target;
  std::vector<int> others;
  for (const ServerId server : LiveServers(map_)) {
    const proto::NodeSlot& slot = map_.servers(server);
    if (slot.rank() == rank) target = server;
    if (slot.rank() != rank && slot.state() == proto::NodeSlot::PRESENT)
      others.push_back(slot.rank());
  }
  if (!target) {
    std::ranges::sort(others);
    const absl::Status unknown =
        absl::NotFoundError(absl::StrFormat("the job has no server %d. Name one of its own: %s.",
                                            rank, DescribeRanks(Role::kServer, others)));
    effects_.messages.push_back({from, ReplyTo(request.request_id(), unknown)});
    return;
  }
  drains_.push_back({from, request.request_id(), *target});
  if (!others.empty()) {
    map_.mutable_servers(*target)->set_state(proto::NodeSlot::DRAINING);
    effects_.notices.push_back("draining " + Describe(Role::kServer, map_.servers(*target)));
    moving_ = true;
    repair_log_.NoteChange(now);
  }
  Settle(/*changed=*/!others.empty(), now);
}

void Coordinator::AnswerDrains() {
  std::erase_if(drains_, [&](const Drain& drain) {
    const proto::NodeSlot& slot = map_.servers(drain.server);
    if (slot.state() == proto::NodeSlot::DRAINING) return false;
    const absl::Status last = absl::FailedPreconditionError(absl::StrFormat(
        "%s the shards of server %d. Start one first.",
        LiveServers(map_).size() > 1 && last_move_.cramped ? "the other servers have no room for"
                                                           : "no other server could take",
        slot.rank()));
    effects_.messages.push_back(
        {drain.peer, ReplyTo(drain.request, IsLive(slot) ? last : absl::OkStatus())});
    return true;
  });
}

}  // namespace kvstore
