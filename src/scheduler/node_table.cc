#include "scheduler/node_table.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace kvstore {
namespace {

constexpr std::int64_t kLongestHeartbeatTimeoutMs = 100'000'000'000;

// A returning node's hello has a whole map, which is too large to keep for every node.
proto::Hello Essentials(const proto::Hello& hello) {
  proto::Hello kept;
  kept.set_role(hello.role());
  kept.set_rank(hello.rank());
  *kept.mutable_node() = hello.node();
  kept.set_store_type(hello.store_type());
  kept.set_most_lanes(hello.most_lanes());
  return kept;
}

}  // namespace

std::string NodeTable::Entry::Name() const {
  if (rank >= 0) return Describe(id(), hello.node());
  return absl::StrFormat("a %s (host %s, pid %d)", NameOf(role()), hello.node().host(),
                         hello.node().pid());
}

NodeTable::Entry& NodeTable::Connect(Peer peer, const proto::Control& request, Instant now) {
  const proto::Hello& hello = request.hello();
  Entry* entry = Find(hello.node().incarnation());
  if (entry == nullptr) {
    const std::chrono::milliseconds asked(
        std::clamp<std::int64_t>(hello.heartbeat_timeout_ms(), 0, kLongestHeartbeatTimeoutMs));
    entries_.push_back({.hello = Essentials(hello),
                        .rank = hello.rank(),
                        .returning = hello.memory().has_map(),
                        .arrived = now,
                        .heartbeat_timeout = std::max<Duration>(config_.heartbeat_timeout, asked),
                        .heartbeat = hello.map_ack()});
    entry = &entries_.back();
    by_incarnation_[entry->incarnation()] = std::prev(entries_.end());
    OfRole& alike = by_role_[entry->role()];
    alike.index[{hello.rank(), entry->incarnation()}] = entry;
    alike.initial_nodes += IsInitial(*entry);
  }
  entry->peers.insert(peer);
  // A hello from a broken connection can arrive after its repetition on the next connection.
  if (!entry->request || request.request_id() > entry->request->second)
    entry->request.emplace(peer, request.request_id());
  entry->last_heard = now;
  by_peer_[peer] = entry;
  return *entry;
}

void NodeTable::Disconnect(Peer peer, const std::string& reason, Instant now) {
  lapsed_.erase(peer);
  const auto found = by_peer_.extract(peer);
  if (!found) return;
  Entry& entry = *found.mapped();
  entry.peers.erase(peer);
  entry.disconnected = now;
  entry.disconnect_reason = reason;
}

void NodeTable::Remove(const Entry& entry) {
  for (const Peer peer : entry.peers) by_peer_.erase(peer);
  OfRole& alike = by_role_.at(entry.role());
  alike.index.erase({entry.hello.rank(), entry.incarnation()});
  alike.initial_nodes -= IsInitial(entry);
  entries_.erase(by_incarnation_.extract(entry.incarnation()).mapped());
}

void NodeTable::Lapse(const Entry& entry) {
  lapsed_.insert(entry.peers.begin(), entry.peers.end());
  Remove(entry);
}

bool NodeTable::IsInitial(const Entry& entry) const {
  return entry.role() != Role::kReader && entry.hello.rank() < Declared(entry.role());
}

NodeTable::Entry* NodeTable::Find(Peer peer) {
  const auto found = by_peer_.find(peer);
  return found == by_peer_.end() ? nullptr : found->second;
}

NodeTable::Entry* NodeTable::Find(std::uint64_t incarnation) const {
  const auto found = by_incarnation_.find(incarnation);
  return found == by_incarnation_.end() ? nullptr : &*found->second;
}

bool NodeTable::SaidGoodbye(std::uint64_t incarnation) const {
  return std::ranges::any_of(Of(Role::kServer), [&](const auto& server) {
    return std::ranges::count(server.second->heartbeat.departed(), incarnation) > 0;
  });
}

std::optional<std::uint64_t> NodeTable::StepsAtGoodbye(std::uint64_t incarnation) const {
  for (const auto& [key, server] : Of(Role::kServer)) {
    for (const proto::Heartbeat::FinalSteps& worker : server->heartbeat.final_steps()) {
      if (worker.incarnation() == incarnation) return worker.steps();
    }
  }
  return std::nullopt;
}

}  // namespace kvstore
