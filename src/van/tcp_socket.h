#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <optional>
#include <span>

#include "base/endpoint.h"
#include "base/unique_fd.h"

namespace kvstore {

// Numeric. Nothing unless the descriptor is a socket with such an address.
std::optional<Endpoint> LocalAddressOf(int socket);
std::optional<Endpoint> PeerAddressOf(int socket);

// A TCP socket. No call blocks.
class TcpSocket {
 public:
  struct Moved {
    std::size_t bytes = 0;
    // The connection has ended: with an errno value, or with 0 if the peer closed it.
    std::optional<int> end;
  };

  // These take numeric addresses, and throw Error. Dial only starts to connect: the socket becomes
  // readable when that has failed, or the peer has spoken.
  static TcpSocket Listen(const Endpoint& address);
  static TcpSocket Dial(const Endpoint& address);

  // A forked child does not get it.
  explicit TcpSocket(UniqueFd socket);

  int fd() const { return socket_.get(); }
  Endpoint LocalAddress() const;
  // Nothing unless it is connected.
  std::optional<Endpoint> PeerAddress() const;

  // Sets the options of a connection that has been made.
  void Tune();
  // Ends the connection both ways. What has arrived can still be read.
  void Shut();

  // The parts are not all empty.
  Moved Read(std::span<iovec> parts, int flags = 0);
  Moved Write(std::span<iovec> parts);

 private:
  UniqueFd socket_;
};

}  // namespace kvstore
