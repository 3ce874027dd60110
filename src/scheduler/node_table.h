#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/config.h"
#include "node/event_loop.h"
#include "protocol/job_map.h"

namespace kvstore {

// The processes that the scheduler is in touch with, whether or not they have a seat in the map.
class NodeTable {
 public:
  struct Entry {
    // Only the role, rank, node and store type.
    proto::Hello hello;
    // -1 until it has a seat, unless it asked for one.
    int rank = -1;
    // A worker's rank or a server's id.
    std::optional<int> slot;
    // It has been in the job under an earlier scheduler.
    bool returning = false;
    // More than one, if it has found this scheduler silent and dialled again.
    std::set<Peer> peers;
    // Its Hello, until that is answered.
    std::optional<std::pair<Peer, std::uint64_t>> request;
    Instant arrived;
    Instant last_heard;
    // Its silence up to then may be the scheduler's own fault.
    Instant excused_until;
    Duration heartbeat_timeout{};
    // When its last connection closed, and why.
    Instant hung_up;
    std::string hang_up_reason;
    proto::Heartbeat map_ack;

    Role role() const { return static_cast<Role>(hello.role()); }
    NodeId id() const { return {role(), rank}; }
    std::uint64_t incarnation() const { return hello.node().incarnation(); }
    std::string Name() const;
  };

  explicit NodeTable(const Config& config) : config_(config) {}

  // Makes an entry, unless the process has one.
  Entry& Connect(Peer peer, const proto::Control& request, Instant now);
  void Disconnect(Peer peer, const std::string& reason, Instant now);
  void Remove(const Entry& entry);
  // Removes one that may be only asleep, and keeps its connections in lapsed() until they close.
  void Lapse(const Entry& entry);

  Entry* Find(Peer peer);
  Entry* Find(std::uint64_t incarnation);
  // In the order that they came.
  std::list<Entry>& entries() { return entries_; }
  const std::list<Entry>& entries() const { return entries_; }
  // Of one role, by the rank that each asked for, and its incarnation.
  using Index = std::map<std::pair<int, std::uint64_t>, const Entry*>;
  const Index& Of(Role role) const { return by_role_.at(role).index; }
  // How many of them could have one of a new job's seats.
  int CountInitialNodes(Role role) const { return by_role_.at(role).initial_nodes; }
  bool IsInitial(const Entry& entry) const;
  bool AllHaveHungUp() const { return by_peer_.empty(); }
  const std::set<Peer>& lapsed() const { return lapsed_; }

 private:
  struct OfRole {
    Index index;
    int initial_nodes = 0;
  };

  const Config& config_;
  std::list<Entry> entries_;
  std::map<Peer, Entry*> by_peer_;
  std::set<Peer> lapsed_;
  std::map<std::uint64_t, std::list<Entry>::iterator> by_incarnation_;
  std::map<Role, OfRole> by_role_ = {{Role::kWorker, {}}, {Role::kServer, {}}, {Role::kReader, {}}};
};

}  // namespace kvstore
