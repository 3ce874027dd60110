#include "van/zmq_socket.h"

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/close_on_fork.h"
#include "kvstore/error.h"
#include "van/tcp_socket.h"

namespace kvstore {
namespace {

constexpr int kConnectTimeoutMs = std::chrono::milliseconds(kConnectTimeout).count();

// With reconnection switched off outright, libzmq discards a lost peer's unread messages, and is
// silent about some failures. So it is put off for days, and the owner closes the socket first.
constexpr int kNeverMs = 1 << 29;

// These events give the descriptors of libzmq's TCP sockets, which forked children must not keep.
constexpr int kOpeningEvents = ZMQ_EVENT_CONNECTED | ZMQ_EVENT_LISTENING | ZMQ_EVENT_ACCEPTED;

// What CURVE adds to a frame.
constexpr std::int64_t kCurveOverhead = 33;

std::optional<Frames> ReceiveFrom(zmq::socket_t& socket) {
  Frames frames;
  do {
    zmq::message_t& frame = frames.emplace_back();
    if (!Uninterrupted([&] { return socket.recv(frame, zmq::recv_flags::dontwait); })) return {};
  } while (frames.back().more());
  return frames;
}

zmq::socket_t OpenSocket(zmq::context_t& context, zmq::socket_type type) {
  zmq::socket_t socket(context, type);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::sndhwm, 0);
  socket.set(zmq::sockopt::rcvhwm, 0);
  return socket;
}

}  // namespace

ZmqSocket::Sockets::~Sockets() {
  if (data) zmq_socket_monitor(data.handle(), nullptr, 0);
}

ZmqSocket::ZmqSocket(zmq::context_t& context, zmq::socket_type type, int events, Poller& poller,
                     Poller::Tag tag) {
  auto& [monitor, data] = sockets_;
  try {
    monitor = OpenSocket(context, zmq::socket_type::pair);
    data = OpenSocket(context, type);
    data.set(zmq::sockopt::maxmsgsize, std::int64_t{kMaxFrameBytes} + kCurveOverhead);
    data.set(zmq::sockopt::handshake_ivl, kConnectTimeoutMs);
    data.set(zmq::sockopt::tcp_keepalive, 1);
    data.set(zmq::sockopt::tcp_keepalive_idle, kKeepAliveSeconds);
    // Without a domain, libzmq takes any stream of bytes for version 1 of its protocol.
    data.set(zmq::sockopt::zap_domain, "kvstore");
    const std::string endpoint = absl::StrCat("inproc://monitor-", tag);
    Uninterrupted([&] {
      if (zmq_socket_monitor(sockets_.data.handle(), endpoint.c_str(), events | kOpeningEvents) !=
          0) {
        throw zmq::error_t();
      }
    });
    Uninterrupted([&] { sockets_.monitor.connect(endpoint); });
  } catch (const zmq::error_t& error) {
    ThrowExhausted("create a ZeroMQ socket", error.num());
  }
  monitor_watch_.emplace(poller, monitor.get(zmq::sockopt::fd), tag);
  data_watch_.emplace(poller, data.get(zmq::sockopt::fd), tag);
}

int ZmqSocket::Bind(const Endpoint& address, const std::optional<CurveKeys>& keys) {
  zmq::socket_t& socket = sockets_.data;
  try {
    if (keys) keys->SecureListener(socket);
    socket.set(zmq::sockopt::ipv6, IsIpv6(address));
    socket.set(zmq::sockopt::backlog, kListenBacklog);
    socket.set(zmq::sockopt::router_mandatory, true);
    Uninterrupted([&] { socket.bind("tcp://" + address.ToString()); });
  } catch (const zmq::error_t& error) {
    ThrowCannotListen(address, error.num());
  }
  const std::string bound = socket.get(zmq::sockopt::last_endpoint);
  return port_ = std::stoi(bound.substr(bound.rfind(':') + 1));
}

void ZmqSocket::Connect(const Endpoint& address, const std::optional<CurveKeys>& keys) {
  zmq::socket_t& socket = sockets_.data;
  port_ = address.port;
  // TCP can connect a socket to itself if nothing listens on the port, which then lingers for a
  // minute. Given a source, libzmq sets SO_REUSEADDR, so the real listener can still bind it.
  const char* any_source = IsIpv6(address) ? "[::]:0;" : "0.0.0.0:0;";
  try {
    if (keys) keys->SecureDialer(socket);
    socket.set(zmq::sockopt::ipv6, IsIpv6(address));
    socket.set(zmq::sockopt::reconnect_ivl, kNeverMs);
    socket.set(zmq::sockopt::connect_timeout, kConnectTimeoutMs);
    Uninterrupted([&] { socket.connect(absl::StrCat("tcp://", any_source, address.ToString())); });
  } catch (const zmq::error_t& error) {
    throw Error(ErrorCode::kInvalidArgument,
                absl::StrCat("cannot connect to ", address.ToString(), ": ", error.what(),
                             ". Check the address."));
  }
}

bool ZmqSocket::SendFrame(zmq::message_t& frame, bool more) {
  const zmq::send_flags flags =
      zmq::send_flags::dontwait | (more ? zmq::send_flags::sndmore : zmq::send_flags::none);
  try {
    return Uninterrupted([&] { return sockets_.data.send(frame, flags); }).has_value();
  } catch (const zmq::error_t& error) {
    if (error.num() != EHOSTUNREACH) throw;
    return false;
  }
}

bool ZmqSocket::Send(Frames frames) {
  for (zmq::message_t& frame : frames) {
    if (!SendFrame(frame, &frame != &frames.back())) return false;
  }
  return true;
}

bool ZmqSocket::SendTo(const std::string& routing_id, Frames frames) {
  zmq::message_t id(routing_id.data(), routing_id.size());
  return SendFrame(id, true) && Send(std::move(frames));
}

std::optional<Frames> ZmqSocket::Receive() { return ReceiveFrom(sockets_.data); }

std::optional<ZmqSocket::Event> ZmqSocket::NextEvent() {
  while (const std::optional<Frames> frames = ReceiveFrom(sockets_.monitor)) {
    std::uint16_t type = 0;
    std::int32_t value = 0;
    const char* bytes = frames->front().data<char>();
    std::memcpy(&type, bytes, sizeof(type));
    std::memcpy(&value, bytes + sizeof(type), sizeof(value));
    const Event event = {.type = type, .fd = value};
    if ((type & kOpeningEvents) == 0) return event;
    KeepFromChildren(event);
  }
  return {};
}

void ZmqSocket::KeepFromChildren(const Event& opening) const {
  CloseOnForkIf(opening.fd, [&] {
    const std::optional<Endpoint> listener = opening.type == ZMQ_EVENT_CONNECTED
                                                 ? PeerAddressOf(opening.fd)
                                                 : LocalAddressOf(opening.fd);
    return listener && listener->port == port_;
  });
}

}  // namespace kvstore
