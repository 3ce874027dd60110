#pragma once

#include <cerrno>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <zmq.hpp>

#include "kvstore/van.h"
#include "van/dialing.h"
#include "van/poller.h"
#include "van/zmq_curve.h"
#include "van/zmq_frames.h"

// A non-blocking wrapper of a ZeroMQ socket and its monitor. ZmqDialer and ZmqListener each own
// one, and use it on the van's thread.
namespace kvstore {

// How many messages are read from one socket before the others have their turn.
inline constexpr int kMessagesPerTurn = 64;

// An item for the receiver: a message or, if it has no frames, the loss of a connection.
struct Arrival {
  Van::Connection connection = 0;
  Frames frames;
  std::string loss;
};
using Inbox = std::deque<Arrival>;

// Repeats `call` after EINTR, which libzmq returns even from calls that do not wait.
template <typename Call>
auto Uninterrupted(const Call& call) {
  while (true) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

// The poller reports `tag` when the socket or its monitor has news, but only once, and a Send can
// swallow that report. So after a report or a Send, call Receive until it returns nothing.
class ZmqSocket {
 public:
  struct Event {
    int type;  // A ZMQ_EVENT_* value.
    int fd;
  };

  // `tag` is unique in the context, and `events` is a mask of ZMQ_EVENT_* values. Throws Error.
  ZmqSocket(zmq::context_t& context, zmq::socket_type type, int events, Poller& poller,
            Poller::Tag tag);

  // These take numeric addresses, and throw Error. Bind returns the port.
  int Bind(const Endpoint& address, const std::optional<CurveKeys>& keys);
  void Connect(const Endpoint& address, const std::optional<CurveKeys>& keys);

  // Returns false if the peer is gone.
  bool Send(Frames frames);
  bool SendTo(const std::string& routing_id, Frames frames);

  // A ROUTER's first frame is the routing id.
  std::optional<Frames> Receive();
  std::optional<Event> NextEvent();

 private:
  bool SendFrame(zmq::message_t& frame, bool more);
  void KeepFromChildren(const Event& opening) const;

  // Stops the monitor before closing it, or libzmq's thread would block for ever sending to it.
  struct Sockets {
    ~Sockets();
    zmq::socket_t monitor;
    zmq::socket_t data;
  };

  Sockets sockets_;
  // The port that the socket listens at, or has dialled.
  int port_ = 0;
  std::optional<Poller::Watch> monitor_watch_;
  std::optional<Poller::Watch> data_watch_;
};

}  // namespace kvstore
