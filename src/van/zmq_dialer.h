#pragma once

#include <optional>
#include <string>
#include <vector>

#include "van/zmq_handshake_probe.h"
#include "van/zmq_socket.h"

namespace kvstore {

// One outgoing connection of the zmq van, over a DEALER socket. The van calls it on its own thread,
// and uses the connection's number as its poller tag.
class ZmqDialer {
 public:
  enum class State { kDrained, kHasMore, kLost };

  // The references outlive this. Throws Error.
  ZmqDialer(zmq::context_t& context, const std::optional<CurveKeys>& keys, Poller& poller,
            Van::Connection connection, const std::string& address);

  void Send(Frames frames);

  // Moves what has arrived to `inbox`. Call it after a Send or a report from the poller, and again
  // while it has more. After kLost, the loss is in the inbox: destroy the dialer.
  State Collect(Inbox& inbox);

 private:
  void Dial(const Endpoint& numeric);
  // Each returns the reason if the connection is lost.
  std::optional<std::string> CheckLookup();
  std::optional<std::string> CheckEvents();
  std::optional<std::string> StartProbe();
  State Lose(std::string reason, Inbox& inbox) const;

  const std::optional<CurveKeys>& keys_;
  Poller& poller_;
  Van::Connection connection_;
  Endpoint address_;
  Endpoint numeric_;
  Instant dialled_at_;
  ZmqSocket socket_;
  std::optional<TimedLookup> lookup_;
  std::vector<Frames> unsent_;  // Messages sent during the lookup.
  bool shook_hands_ = false;
  std::optional<ZmqHandshakeProbe> probe_;
};

}  // namespace kvstore
