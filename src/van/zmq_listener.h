#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/rare_log.h"
#include "van/zmq_socket.h"

namespace kvstore {

// All accepted connections of the zmq van, over one ROUTER socket. Used on the van's thread.
//
// The monitor names only the descriptor that was closed, and by the time we hear of it, a new peer
// may have that descriptor. So a close merely makes its peers suspects, and they are probed until
// the ROUTER refuses to send to one, which it does only for a dead peer, and then always.
class ZmqListener {
 public:
  // Throws Error.
  ZmqListener(zmq::context_t& context, const std::optional<CurveKeys>& keys, Poller& poller,
              Poller::Tag tag, const std::string& address,
              std::function<Van::Connection()> new_connection);

  const std::string& address() const { return address_; }

  // These ignore a connection that is not, or no longer, the listener's.
  void Send(Van::Connection to, Frames frames);
  void Disconnect(Van::Connection connection);

  // Moves what has arrived to `inbox`, and returns whether there is more. Call it after any other
  // call or a report from the poller.
  bool Collect(Inbox& inbox);

 private:
  struct Peer {
    Van::Connection connection = 0;
    int fd = -1;
    bool announced = false;  // Whether one of its messages has gone to the inbox.
  };

  void Accept(Frames frames, Inbox& inbox);
  // Probes the suspects, and returns the routing ids of the dead.
  std::vector<std::string> Probe();
  void RemoveDeadPeer(const std::string& routing_id, Inbox& inbox);
  bool IsOpen(const Peer& peer) const { return routing_ids_.contains(peer.connection); }
  bool IsSuspect(const Peer& peer) const;

  std::function<Van::Connection()> new_connection_;
  ZmqSocket socket_;
  std::string address_;
  // By routing id. A disconnected peer stays until it closes, so that it does not seem new.
  absl::flat_hash_map<std::string, Peer> peers_;
  absl::flat_hash_map<Van::Connection, std::string> routing_ids_;  // Only open connections.
  // For each descriptor, the closes that were reported minus the peers that were found dead.
  absl::flat_hash_map<int, int> unexplained_closes_;
  Alarm probe_alarm_;
  Poller::Watch probe_watch_;
  Duration probe_delay_{};
  RareLog refusals_{kRefusedConnection};
};

}  // namespace kvstore
