#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/config.h"
#include "node/event_loop.h"
#include "protocol/control.h"

namespace kvstore {

// Who is in the job, and under which rank.
class Roster {
 public:
  struct Entry {
    // The rank is -1 until AssignRanks, unless the node asked for one.
    NodeId id;
    Peer peer;
    proto::Node node;
    // Its Hello's request id.
    std::uint64_t hello = 0;
    Duration heartbeat_timeout{};
    Instant last_heard;
    std::uint64_t progress = 0;
    bool departed = false;

    std::string Name() const;
  };

  explicit Roster(const Config& config) : config_(config) {}

  // Refuses, with a message for the node, one that does not fit this job.
  absl::Status Admit(Peer peer, const proto::Control& request, Instant now);

  bool complete() const;
  // "missing worker 1; joined: worker 0 (host a, pid 7), ...".
  std::string DescribeMissing() const;
  // Gives the nodes that asked for none the free ranks, in the order that they came.
  void AssignRanks();

  Entry* Find(Peer peer);
  std::vector<Entry>& entries() { return entries_; }
  const std::vector<Entry>& entries() const { return entries_; }
  const std::string& store_type() const { return store_type_; }

 private:
  absl::Status CheckFits(const proto::Hello& hello) const;
  int Declared(Role role) const;
  int Joined(Role role) const;
  std::vector<int> FreeRanks(Role role) const;

  const Config& config_;
  std::vector<Entry> entries_;
  std::map<Peer, std::size_t> by_peer_;
  std::map<NodeId, std::size_t> by_id_;
  std::map<Role, int> joined_;
  std::string store_type_;
};

}  // namespace kvstore
