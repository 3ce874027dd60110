#pragma once

#include <optional>
#include <string>

#include "van/dialing.h"
#include "van/tcp_socket.h"

namespace kvstore {

// Finds out why a peer has closed during the handshake, which libzmq does not tell a dialer. It
// dials again and reads the peer's greeting, which names its security mechanism (RFC 23). ZmqDialer
// drives it, on the van's thread.
class ZmqHandshakeProbe {
 public:
  // The poller reports `tag` when Advance has work. Throws Error.
  ZmqHandshakeProbe(Endpoint address, const Endpoint& numeric, bool has_secret, Poller& poller,
                    Poller::Tag tag);

  // Returns the reason for the loss, once it is known.
  std::optional<std::string> Advance();

 private:
  std::string Conclude() const;

  Endpoint address_;
  bool has_secret_;
  TcpSocket socket_;
  Poller::Watch watch_;
  ConnectDeadline deadline_;
  std::string greeting_;
};

}  // namespace kvstore
