#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "kvstore/buffer.h"
#include "kvstore/export.h"

namespace kvstore {

// Either part may be empty. A header is at most kMaxHeaderBytes long; a body has no limit.
struct Message {
  static constexpr std::size_t kMaxHeaderBytes = std::size_t{16} << 20;

  std::string header;
  Buffer body;
};

// A transport. It only moves messages: ranks, retries and flow control live above it.
//
// On one connection, messages arrive whole, once and in order, until the connection is lost. A van
// never reconnects. One thread at a time calls a van, and no call blocks. Once the destructor has
// returned, the van touches no buffer that it was given; it may drop what it has not yet sent.
class KVSTORE_API Van {
 public:
  // A connection's number, which the van chooses and never reuses.
  using Connection = std::uint64_t;

  // What Poll calls. A receiver may call Connect, Send and Disconnect on the van.
  class Receiver {
   public:
    virtual ~Receiver() = default;

    // Asked before each body that is not empty. Returns `size` bytes to receive it into, or an
    // empty Buffer to leave the choice to the van. `size` is the peer's claim: check it before you
    // allocate. If the connection is lost meanwhile, the buffer may be left partly written.
    virtual Buffer Place(Connection from, std::string_view header, std::size_t size) = 0;

    // An accepted connection first shows itself here or in Place. A body that was not placed is
    // aligned to 8 bytes and may borrow the van's memory: it stays valid while it is held, even
    // after the van is gone, but holding it can hold up the messages behind it.
    virtual void OnMessage(Connection from, Message message) = 0;

    // The connection could not be made, or its peer closed it or died. Called once, after the
    // connection's last message, and not for an accepted connection that never showed itself.
    virtual void OnLost(Connection connection, std::string_view reason) = 0;
  };

  virtual ~Van() = default;

  // Accepts connections at "host:port", with a numeric host (IPv6 in brackets) and port 0 for any.
  // Returns the address for Connect. Called at most once. Throws Error.
  virtual std::string Listen(const std::string& address) = 0;

  // Starts to connect, and can be sent to at once. Failure is reported through OnLost.
  virtual Connection Connect(const std::string& address) = 0;

  // Queues a message, or drops it if the connection is gone. The body is shared, not copied: the
  // caller leaves it unchanged until the van drops its owner or the peer has answered.
  virtual void Send(Connection to, Message message) = 0;

  // Forgets a connection: nothing more is reported of it, and unsent messages may be dropped.
  // The peer gets OnLost. Here and after a loss, the van soon drops the owners of the buffers that
  // it was given for the connection: a failover waits for that.
  virtual void Disconnect(Connection connection) = 0;

  // Sends and receives a bounded amount. Returns whether anything happened.
  virtual bool Poll(Receiver& receiver) = 0;

  // Returns a file descriptor that becomes readable when Poll has work, or -1 if it has work
  // already. The promise holds until the next call on this van.
  virtual int PrepareToSleep() = 0;

  // Optional: without it, every node of the job works on one thread. Returns a van for lane 1, 2
  // or a later one, which another thread will use; this van is lane 0. Its Connect reaches the van
  // of the same lane at that address, and it accepts such connections wherever this van listens.
  // It is called after Listen, and the vans may be destroyed in any order.
  virtual std::unique_ptr<Van> MakeLane(int /*lane*/) { return nullptr; }
};

using VanFactory = std::function<std::unique_ptr<Van>()>;

}  // namespace kvstore
