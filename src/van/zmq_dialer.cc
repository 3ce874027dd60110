#include "van/zmq_dialer.h"

#include <sys/socket.h>

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace kvstore {
namespace {

// A retry is announced, though put off, whenever an attempt has failed.
constexpr int kEvents =
    ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED;

std::string Closed(const Endpoint& address) {
  return absl::StrCat(address.ToString(), " closed the connection or died");
}

std::string NobodyListens(const Endpoint& address) {
  return absl::StrCat("nothing accepts connections at ", address.ToString(),
                      ". Check the address, the firewall, and that the node has started.");
}

std::string NotOurs(const Endpoint& address) {
  return absl::StrCat(address.ToString(), " does not answer as a kvstore node. Check the address, ",
                      "and that no other program has that port.");
}

// Closed in the usual way, a socket that is connected to itself would linger for a minute on the
// very port that the real listener is about to need.
void FreePortAtClose(int fd) {
  sockaddr_storage local = {};
  sockaddr_storage remote = {};
  socklen_t size = sizeof(local);
  if (getsockname(fd, reinterpret_cast<sockaddr*>(&local), &size) == 0 &&
      getpeername(fd, reinterpret_cast<sockaddr*>(&remote), &size) == 0 &&
      std::memcmp(&local, &remote, sizeof(local)) == 0) {
    const linger reset = {.l_onoff = 1, .l_linger = 0};
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
  }
}

}  // namespace

ZmqDialer::Resolving::Resolving(const std::string& name, Poller& poller, Poller::Tag tag)
    : lookup(name),
      lookup_watch(poller, lookup.fd(), tag),
      deadline_watch(poller, deadline.fd(), tag) {
  deadline.Set(kConnectTimeout);
}

ZmqDialer::ZmqDialer(zmq::context_t& context, Poller& poller, Van::Connection connection,
                     const std::string& address)
    : connection_(connection),
      address_(ParseAddress(address)),
      socket_(context, zmq::socket_type::dealer, kEvents, poller, connection) {
  if (IsNumeric(address_)) {
    Dial(address_);
  } else {
    resolving_ = std::make_unique<Resolving>(address_.host, poller, connection);
  }
}

void ZmqDialer::Dial(const Endpoint& numeric) {
  socket_.Connect(numeric);
  socket_.Send(SignalFrames(ZmqKind::kHello));
}

void ZmqDialer::Send(Frames frames) {
  if (resolving_) {
    resolving_->unsent.push_back(std::move(frames));
  } else {
    socket_.Send(std::move(frames));  // The monitor reports a loss.
  }
}

ZmqDialer::State ZmqDialer::Collect(Inbox& inbox) {
  std::optional<std::string> loss = CheckLookup();
  if (!loss) loss = CheckEvents();
  for (int count = 0; loss || count < kMessagesPerTurn; ++count) {
    std::optional<Frames> frames = socket_.Receive();
    if (!frames) return loss ? Lose(*std::move(loss), inbox) : State::kDrained;
    switch (ZmqKindOf(*frames)) {
      case ZmqKind::kMessage:
        inbox.push_back({.connection = connection_, .frames = *std::move(frames)});
        break;
      case ZmqKind::kProbe:
        break;
      case ZmqKind::kGoodbye:
        return Lose(Closed(address_), inbox);
      case ZmqKind::kHello:  // Our own: TCP can connect a socket to itself if the port is free.
        FreePortAtClose(zmq_msg_get(frames->front().handle(), ZMQ_SRCFD));
        return Lose(NobodyListens(address_), inbox);
      default:
        return Lose(NotOurs(address_), inbox);
    }
  }
  return State::kHasMore;
}

std::optional<std::string> ZmqDialer::CheckLookup() {
  if (!resolving_) return {};
  const std::optional<absl::StatusOr<std::string>> host = resolving_->lookup.Result();
  if (!host) {
    if (!resolving_->deadline.Rang()) return {};
    return absl::StrCat("cannot resolve '", address_.host, "': no answer in ",
                        FormatSeconds(kConnectTimeout),
                        ". Check the name server, or give the host's numeric address.");
  }
  if (!host->ok()) {
    return absl::StrCat(host->status().message(), ". Check the name, or give a numeric address.");
  }
  std::vector<Frames> unsent = std::move(resolving_->unsent);
  resolving_.reset();
  const absl::Status dialled = Catching([&] { Dial({host->value(), address_.port}); });
  if (!dialled.ok()) return std::string(dialled.message());
  for (Frames& frames : unsent) Send(std::move(frames));
  return {};
}

std::optional<std::string> ZmqDialer::CheckEvents() {
  while (const std::optional<ZmqSocket::Event> event = socket_.NextEvent()) {
    if (event->type == ZMQ_EVENT_CONNECT_RETRIED) return NobodyListens(address_);
    if (event->type == ZMQ_EVENT_DISCONNECTED) {
      return shook_hands_ ? Closed(address_) : NotOurs(address_);
    }
    shook_hands_ = true;
  }
  return {};
}

ZmqDialer::State ZmqDialer::Lose(std::string reason, Inbox& inbox) const {
  inbox.push_back({.connection = connection_, .loss = std::move(reason)});
  return State::kLost;
}

}  // namespace kvstore
