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
  shards.resize(std::min(count, kMostShardsInALine));
  return absl::StrFormat("%d of the %d shards (%s%s)", count, total, absl::StrJoin(shards, ", "),
                         count > shards.size() ? ", ..." : "");
}

void Vacate(proto::Seat& seat, proto::Seat::State state, std::uint64_t map_number) {
  seat.set_state(state);
  seat.set_since(map_number + 1);
  proto::Node& node = *seat.mutable_node();
  node.clear_address();
  node.clear_shm_address();
  node.clear_updaters();
}

}  // namespace

void Coordinator::CheckNodes(Instant now) {
  const bool isolated = IsIsolated(now);
  std::vector<Death> deaths;
  for (auto it = roster_.entries().begin(); it != roster_.entries().end();) {
    Entry& node = *it++;
    if (node.seat && !IsLive(SeatOf(map_, node.role(), *node.seat))) continue;
    // When this scheduler hears nobody, the fault is probably its own.
    if (isolated) node.excused_until = now + node.heartbeat_timeout;
    const std::optional<Death> death = Diagnose(node, now);
    if (!death) continue;
    if (node.seat) {
      deaths.push_back(*death);
    } else if (running() || recovery_ || !roster_.IsFounder(node)) {
      roster_.Lapse(node);
    } else {
      End({absl::UnavailableError(absl::StrFormat("%s %s. %s, and restart the job.", node.Name(),
                                                  death->what_happened, death->remedy)),
           node.rank >= 0 ? std::optional(node.id()) : std::nullopt},
          now);
    }
  }
  if (!deaths.empty()) Bury(deaths, now);
}

bool Coordinator::IsIsolated(Instant now) {
  const auto connected = std::ranges::count_if(
      roster_.entries(), [](const Entry& node) { return node.seat && !node.peers.empty(); });
  if (connected < 2 || isolation_.waited(now) < config_.heartbeat_timeout * 3 / 4) return false;
  const std::string message = absl::StrFormat(
      "the scheduler has heard from no node for %s: it is cut off, or they are all frozen. Look at "
      "its network.",
      FormatSeconds(isolation_.waited(now)));
  const Patience::Verdict verdict =
      isolation_.Check(now, config_.timeout, config_.heartbeat_timeout);
  if (verdict == Patience::Verdict::kWarn) effects_.warnings.push_back(message);
  if (verdict == Patience::Verdict::kGiveUp) End({absl::UnavailableError(message)}, now);
  return true;
}

std::optional<Coordinator::Death> Coordinator::Diagnose(const Entry& node, Instant now) {
  const int seat = node.seat.value_or(-1);
  if (node.peers.empty()) {
    if (now < node.hung_up + kTimeToRedial) {
      next_deadline_ = std::min(next_deadline_, node.hung_up + kTimeToRedial);
      return std::nullopt;
    }
    const char* also = node.role() == Role::kWorker ? ", or exited without closing its store" : "";
    return Death{
        node.role(), seat,
        absl::StrFormat("is gone (%s): it crashed or was killed%s", node.hang_up_reason, also),
        "Look at its log", now - node.hung_up};
  }
  const Duration silence = now - std::max(node.last_heard, node.excused_until);
  if (silence <= node.heartbeat_timeout) return std::nullopt;
  return Death{node.role(), seat,
               absl::StrFormat("has sent no heartbeat for %s: it is frozen or cut off",
                               FormatSeconds(silence)),
               "Look at its host, or raise KVSTORE_HEARTBEAT_TIMEOUT", silence};
}

// The nodes may be well, and only the network between them broken. The job goes on without one of
// them if it can.
void Coordinator::JudgeComplaints(Instant now) {
  const std::optional<Complaints::Case> heard = complaints_.Take(map_, now);
  if (!heard) return;
  for (const auto [role, seat] : heard->suspects) {
    proto::JobMap trial = map_;
    const bool dispensable =
        role == Role::kServer
            ? DropServers(trial, {seat}, SettledServers()).lost.empty()
            : static_cast<WorkerPolicy>(map_.on_worker_death()) != WorkerPolicy::kFail;
    if (!dispensable) continue;
    effects_.warnings.push_back(heard->message);
    return Bury({{role, seat, "is cut off from part of the job", "", config_.heartbeat_timeout}},
                now);
  }
  const auto [role, seat] = heard->suspects.front();
  End({absl::UnavailableError(heard->message), NodeId{role, SeatOf(map_, role, seat).rank()}}, now);
}

bool Coordinator::WorkersHaveClosed() const {
  const bool shrinks = static_cast<WorkerPolicy>(map_.on_worker_death()) == WorkerPolicy::kShrink;
  bool any = false;
  for (const proto::Seat& seat : map_.workers()) {
    if (shrinks && seat.state() == proto::Seat::DEAD) continue;
    if (seat.state() != proto::Seat::LEFT && !SaidGoodbye(roster_, seat.node().incarnation()))
      return false;
    any = true;
  }
  return any;
}

void Coordinator::Bury(const std::vector<Death>& deaths, Instant now) {
  // Servers that have had every goodbye do not wait for a scheduler that is frozen or cut off.
  if (WorkersHaveClosed()) return End({}, now);
  std::vector<Death> servers;
  std::ranges::copy_if(deaths, std::back_inserter(servers),
                       [](const Death& death) { return death.role == Role::kServer; });
  if (!servers.empty()) BuryServers(servers, now);
  for (const Death& death : deaths) {
    if (death.role == Role::kWorker) BuryWorker(death, now);
  }
  // The dead get this map or the verdict too, in case they are only asleep.
  if (!outcome_) Publish(now);
  for (const Death& death : deaths) {
    const proto::Seat& seat = SeatOf(map_, death.role, death.seat);
    meetings_.Withdraw({death.role, seat.rank()});
    if (const Entry* node = roster_.Find(seat.node().incarnation())) roster_.Remove(*node);
  }
  Settle(/*changed=*/false, now);
}

void Coordinator::BuryWorker(const Death& death, Instant now) {
  proto::Seat& seat = *map_.mutable_workers(death.seat);
  if (SaidGoodbye(roster_, seat.node().incarnation())) return seat.set_state(proto::Seat::LEFT);
  const std::string news = Describe(Role::kWorker, seat) + " " + death.what_happened;
  const auto policy = static_cast<WorkerPolicy>(map_.on_worker_death());
  if (policy == WorkerPolicy::kFail) {
    return End({absl::UnavailableError(
                    absl::StrFormat("%s. %s, and restart the job.", news, death.remedy)),
                NodeId{Role::kWorker, death.seat}},
               now);
  }
  Vacate(seat, proto::Seat::DEAD, map_.version().number());
  vacancies_.erase(death.seat);
  effects_.warnings.push_back(news + (policy == WorkerPolicy::kWait
                                          ? ". The job waits for its replacement."
                                          : ". Rounds go on without it."));
}

void Coordinator::BuryServers(const std::vector<Death>& deaths, Instant now) {
  std::set<ServerId> dead;
  std::vector<std::string> stories;
  for (const Death& death : deaths) {
    dead.insert(death.seat);
    stories.push_back(Describe(Role::kServer, map_.servers(death.seat)) + " " +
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
         NodeId{Role::kServer, map_.servers(deaths.front().seat).rank()}},
        now);
  }
  for (std::size_t i = 0; i < deaths.size(); ++i) {
    Vacate(*map_.mutable_servers(deaths[i].seat), proto::Seat::DEAD, map_.version().number());
    effects_.warnings.push_back(absl::StrFormat("%s. Detected in %s; failing over.", stories[i],
                                                FormatMilliseconds(deaths[i].detection)));
  }
  auto& seats = *map_.mutable_servers();
  if (std::ranges::count(seats, proto::Seat::PRESENT, &proto::Seat::state) == 0) {
    for (proto::Seat& seat : seats) {
      if (IsLive(seat)) seat.set_state(proto::Seat::PRESENT);
    }
  }
  moving_ = true;
  repair_log_.NoteLoss(promotion.promoted, now);
}

void Coordinator::CheckVacancies(Instant now) {
  if (static_cast<WorkerPolicy>(map_.on_worker_death()) != WorkerPolicy::kWait) return;
  for (const proto::Seat& seat : map_.workers()) {
    if (seat.state() != proto::Seat::DEAD) continue;
    Patience& patience = vacancies_.try_emplace(seat.rank(), now).first->second;
    const Patience::Verdict verdict =
        patience.Check(now, config_.timeout, Patience::kQuietAtStartUp);
    if (verdict == Patience::Verdict::kKeepWaiting) continue;
    const std::string message = absl::StrFormat(
        "%s died %s ago, and nothing has taken its place. Start a worker with DMLC_WORKER_ID=%d, "
        "or raise KVSTORE_TIMEOUT.",
        Describe(Role::kWorker, seat), FormatSeconds(patience.waited(now)), seat.rank());
    if (verdict == Patience::Verdict::kGiveUp) {
      return End({absl::DeadlineExceededError(message), NodeId{Role::kWorker, seat.rank()}}, now);
    }
    effects_.warnings.push_back(message);
  }
}

std::set<ServerId> Coordinator::SettledServers() const {
  std::set<ServerId> settled;
  for (const auto& [key, node] : roster_.Of(Role::kServer)) {
    if (node->seat && FromProto(node->standing.settled()) == FromProto(map_.version()))
      settled.insert(*node->seat);
  }
  return settled;
}

Loads Coordinator::WithReports(Loads loads) const {
  for (const auto& [key, node] : roster_.Of(Role::kServer)) {
    if (node->seat) loads.Add(map_, *node->seat, node->standing.vitals().memory());
  }
  return loads;
}

// Shards move only when every server has settled. So no server can miss that it was deposed and
// promoted again, and nothing that it sent as the primary is still on its way by then.
void Coordinator::MoveOn(Instant now) {
  MapVersion adopted = FromProto(map_.version());
  for (const auto& [key, node] : roster_.Of(Role::kServer)) {
    if (node->seat) adopted = std::min(adopted, FromProto(node->standing.adopted()));
  }
  repair_log_.NoteAdopted(adopted, now);
  const auto unsettled = [&](const proto::Seat& seat) {
    const Entry* node = roster_.Find(seat.node().incarnation());
    return IsLive(seat) &&
           (node == nullptr || FromProto(node->standing.settled()) != FromProto(map_.version()));
  };
  if (!moving_ || unsettled_server_.IsAmong(map_.servers(), unsettled)) return;

  last_move_ = MoveShards(map_, WithReports({}));
  moving_ = last_move_.changed;
  next_move_retry_ = now + kBetweenMoveRetries;
  if (moving_) repair_log_.NoteChange(now);
  std::vector<ServerId> drained;
  for (const ServerId server : LiveServers(map_)) {
    proto::Seat& seat = *map_.mutable_servers(server);
    if (seat.state() != proto::Seat::DRAINING) continue;
    if (HoldsShards(map_, server)) {
      // The others have taken all that they can, and it gets that back.
      if (!last_move_.changed) seat.set_state(proto::Seat::PRESENT);
      moving_ = true;
      continue;
    }
    effects_.news.push_back(Describe(Role::kServer, seat) + " is drained, and leaves");
    Vacate(seat, proto::Seat::LEFT, map_.version().number());
    drained.push_back(server);
  }
  repair_log_.NoteMove(/*at_goal=*/!moving_, last_move_, now);
  if (moving_ || !drained.empty()) Publish(now);
  for (const ServerId server : drained)
    roster_.Remove(*roster_.Find(map_.servers(server).node().incarnation()));
  Settle(/*changed=*/false, now);
}

void Coordinator::RetryCrampedMove(Instant now) {
  if (moving_ || !last_move_.cramped || now < next_move_retry_ || outcome_) return;
  moving_ = true;
  MoveOn(now);
}

void Coordinator::OnDrain(Peer from, const proto::Control& request, Instant now) {
  const int rank = request.drain().rank();
  std::optional<ServerId> target;
  std::vector<int> others;
  for (const ServerId server : LiveServers(map_)) {
    const proto::Seat& seat = map_.servers(server);
    if (seat.rank() == rank) target = server;
    if (seat.rank() != rank && seat.state() == proto::Seat::PRESENT) others.push_back(seat.rank());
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
    map_.mutable_servers(*target)->set_state(proto::Seat::DRAINING);
    effects_.news.push_back("draining " + Describe(Role::kServer, map_.servers(*target)));
    moving_ = true;
    repair_log_.NoteChange(now);
  }
  Settle(/*changed=*/!others.empty(), now);
}

void Coordinator::AnswerDrains() {
  std::erase_if(drains_, [&](const Drain& drain) {
    const proto::Seat& seat = map_.servers(drain.server);
    if (seat.state() == proto::Seat::DRAINING) return false;
    const absl::Status last = absl::FailedPreconditionError(absl::StrFormat(
        "%s the shards of server %d. Start one first.",
        LiveServers(map_).size() > 1 && last_move_.cramped ? "the other servers have no room for"
                                                           : "no other server could take",
        seat.rank()));
    effects_.messages.push_back(
        {drain.peer, ReplyTo(drain.request, IsLive(seat) ? last : absl::OkStatus())});
    return true;
  });
}

}  // namespace kvstore
