#include "scheduler/roster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace kvstore {
namespace {

constexpr std::size_t kMostNamesInALine = 8;
constexpr std::int64_t kLongestHeartbeatTimeoutMs = 100'000'000'000;

}  // namespace

std::string Roster::Entry::Name() const {
  if (id.rank >= 0) return Describe(id, node);
  return absl::StrFormat("a %s (host %s, pid %d)", NameOf(id.role), node.host(), node.pid());
}

absl::Status Roster::Admit(Peer peer, const proto::Control& request, Instant now) {
  const proto::Hello& hello = request.hello();
  KV_RETURN_IF_ERROR(CheckFits(hello));
  const NodeId id{static_cast<Role>(hello.role()), hello.rank()};
  const std::chrono::milliseconds asked(
      std::clamp<std::int64_t>(hello.heartbeat_timeout_ms(), 0, kLongestHeartbeatTimeoutMs));
  by_peer_[peer] = entries_.size();
  if (id.rank >= 0) by_id_[id] = entries_.size();
  ++joined_[id.role];
  entries_.push_back({.id = id,
                      .peer = peer,
                      .node = hello.node(),
                      .hello = request.request_id(),
                      .heartbeat_timeout = std::max<Duration>(config_.heartbeat_timeout, asked),
                      .last_heard = now});
  if (id.role == Role::kWorker) store_type_ = hello.store_type();
  return absl::OkStatus();
}

absl::Status Roster::CheckFits(const proto::Hello& hello) const {
  const auto role = static_cast<Role>(hello.role());
  if (role != Role::kWorker && role != Role::kServer) {
    return absl::InvalidArgumentError("it is neither a worker nor a server.");
  }
  const auto disagree = [](const char* variable, const auto& theirs, const auto& ours) {
    return absl::FailedPreconditionError(absl::StrCat("it has ", variable, "=", theirs,
                                                      ", but the scheduler has ", ours,
                                                      ". Give every node the same value."));
  };
  if (hello.num_workers() != config_.num_workers) {
    return disagree("DMLC_NUM_WORKER", hello.num_workers(), config_.num_workers);
  }
  if (hello.num_servers() != config_.num_servers) {
    return disagree("DMLC_NUM_SERVER", hello.num_servers(), config_.num_servers);
  }
  if (hello.van() != config_.van) return disagree("KVSTORE_VAN", hello.van(), config_.van);

  const bool worker = role == Role::kWorker;
  if (Joined(role) == Declared(role)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "it is one too many: the job has its %d %s%s. Start fewer, or raise %s on every node.",
        Declared(role), NameOf(role), Declared(role) == 1 ? "" : "s",
        worker ? "DMLC_NUM_WORKER" : "DMLC_NUM_SERVER"));
  }
  if (hello.rank() < -1 || hello.rank() >= Declared(role)) {
    return absl::InvalidArgumentError(absl::StrFormat("there is no rank %d.", hello.rank()));
  }
  if (const auto holder = by_id_.find({role, hello.rank()}); holder != by_id_.end()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its rank is taken by %s. Give each %s its own %s.", entries_[holder->second].Name(),
        NameOf(role), worker ? "DMLC_WORKER_ID" : "DMLC_SERVER_ID"));
  }
  if (worker && Joined(role) > 0 && hello.store_type() != store_type_) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "it created a '%s' store, but an earlier worker created '%s'. Use one type in a job.",
        hello.store_type(), store_type_));
  }
  return absl::OkStatus();
}

bool Roster::complete() const {
  return Joined(Role::kWorker) == config_.num_workers &&
         Joined(Role::kServer) == config_.num_servers;
}

std::string Roster::DescribeMissing() const {
  std::vector<std::string> missing;
  for (const Role role : {Role::kWorker, Role::kServer}) {
    const int count = Declared(role) - Joined(role);
    if (count == 0) continue;
    // Which ranks are missing is known only if all that came brought theirs.
    const std::vector<int> free = FreeRanks(role);
    missing.push_back(std::ssize(free) == count
                          ? DescribeRanks(role, free)
                          : absl::StrFormat("%d %s%s", count, NameOf(role), count == 1 ? "" : "s"));
  }
  std::vector<std::string> present;
  for (std::size_t i = 0; i < std::min(entries_.size(), kMostNamesInALine); ++i) {
    present.push_back(entries_[i].Name());
  }
  if (entries_.size() > present.size()) {
    present.push_back(absl::StrFormat("%d more", entries_.size() - present.size()));
  }
  return absl::StrFormat("missing %s; joined: %s", absl::StrJoin(missing, " and "),
                         present.empty() ? "nobody" : absl::StrJoin(present, ", "));
}

void Roster::AssignRanks() {
  for (const Role role : {Role::kWorker, Role::kServer}) {
    const std::vector<int> free = FreeRanks(role);
    auto next = free.begin();
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      NodeId& id = entries_[i].id;
      if (id.role != role || id.rank >= 0) continue;
      id.rank = *next++;
      by_id_[id] = i;
    }
  }
}

Roster::Entry* Roster::Find(Peer peer) {
  const auto found = by_peer_.find(peer);
  return found == by_peer_.end() ? nullptr : &entries_[found->second];
}

int Roster::Declared(Role role) const {
  return role == Role::kWorker ? config_.num_workers : config_.num_servers;
}

int Roster::Joined(Role role) const {
  const auto found = joined_.find(role);
  return found == joined_.end() ? 0 : found->second;
}

std::vector<int> Roster::FreeRanks(Role role) const {
  std::vector<int> free;
  for (int rank = 0; rank < Declared(role); ++rank) {
    if (!by_id_.contains({role, rank})) free.push_back(rank);
  }
  return free;
}

}  // namespace kvstore
