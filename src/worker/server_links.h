#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/config.h"
#include "base/patience.h"
#include "node/event_loop.h"

namespace kvstore {

// A worker's connection to each server: through shared memory if that connects, which it does only
// within a host, and otherwise through the network van. Used on the loop's thread.
class ServerLinks {
 public:
  // The references outlive this.
  ServerLinks(const Config& config, const proto::Job& job, EventLoop& loop,
              std::unique_ptr<Van> network);

  // Makes the attempts that are due. To be called until ready() or failure().
  void KeepConnecting(Instant now);
  bool ready() const { return attached_ == links_.size(); }
  const std::optional<Failure>& failure() const { return failure_; }

  void OnLost(Peer peer, const absl::Status& reason, Instant now);

  // Only for attached servers.
  std::optional<int> ServerAt(Peer peer) const;
  Peer PeerOf(int server) const { return *links_[server].peer; }
  // The credit that suits each link.
  std::vector<std::uint64_t> Windows() const;

  // "server 1 (host a, pid 7)".
  std::string NameOf(int server) const;

 private:
  struct Link {
    bool shm = false;
    std::optional<Peer> peer;
    bool attached = false;
    Instant connect_at;
    std::string error = "no answer";
  };

  void Connect(int server);
  std::string CannotReach(int server, const std::string& why) const;
  void Fail(int server, absl::Status status);

  const Config& config_;
  const proto::Job& job_;
  EventLoop& loop_;
  std::size_t network_van_;
  std::size_t shm_van_ = 0;
  std::vector<Link> links_;
  std::map<Peer, int> server_at_;
  std::size_t attached_ = 0;
  Patience patience_{loop_.Now()};
  std::optional<Failure> failure_;
};

}  // namespace kvstore
