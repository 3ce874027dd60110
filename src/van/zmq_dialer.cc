#include "van/zmq_dialer.h"

#include <utility>

#include "kvstore/error.h"

namespace kvstore {
namespace {

// libzmq reports a failed attempt as CONNECT_RETRIED, although the retry is put off for days.
constexpr int kEvents =
    ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED;

}  // namespace

ZmqDialer::ZmqDialer(zmq::context_t& context, const std::optional<CurveKeys>& keys, Poller& poller,
                     Van::Connection connection, const std::string& address)
    : keys_(keys),
      poller_(poller),
      connection_(connection),
      address_(ParseAddress(address)),
      socket_(context, zmq::socket_type::dealer, kEvents, poller, connection) {
  if (IsNumeric(address_)) {
    Dial(address_);
  } else {
    lookup_.emplace(address_, poller, connection);
  }
}

void ZmqDialer::Dial(const Endpoint& numeric) {
  numeric_ = numeric;
  dialled_at_ = Clock::now();
  socket_.Connect(numeric, keys_);
  socket_.Send(SignalFrames(ZmqKind::kHello));
}

void ZmqDialer::Send(Frames frames) {
  if (lookup_) {
    unsent_.push_back(std::move(frames));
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
        return Lose(ClosedBy(address_), inbox);
      // Our own hello: TCP can connect a socket to itself if the port is free.
      case ZmqKind::kHello:
        return Lose(NobodyListensAt(address_), inbox);
      default:
        return Lose(StrangerAt(address_), inbox);
    }
  }
  return State::kHasMore;
}

std::optional<std::string> ZmqDialer::CheckLookup() {
  if (!lookup_) return {};
  try {
    const std::optional<Endpoint> numeric = lookup_->Result();
    if (!numeric) return {};
    lookup_.reset();
    Dial(*numeric);
  } catch (const Error& error) {
    return error.what();
  }
  for (Frames& frames : std::exchange(unsent_, {})) Send(std::move(frames));
  return {};
}

std::optional<std::string> ZmqDialer::CheckEvents() {
  while (const std::optional<ZmqSocket::Event> event = socket_.NextEvent()) {
    if (probe_) continue;
    if (event->type == ZMQ_EVENT_CONNECT_RETRIED) return NobodyListensAt(address_);
    if (event->type == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
      shook_hands_ = true;
    } else if (auto loss = shook_hands_ ? ClosedBy(address_) : StartProbe()) {
      return loss;
    }
  }
  return probe_ ? probe_->Advance() : std::nullopt;
}

std::optional<std::string> ZmqDialer::StartProbe() {
  // A handshake that ends this late has timed out: the peer kept silent, and did not refuse.
  if (Clock::now() - dialled_at_ >= kConnectTimeout * 9 / 10) return StrangerAt(address_);
  try {
    probe_.emplace(address_, numeric_, keys_.has_value(), poller_, connection_);
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

ZmqDialer::State ZmqDialer::Lose(std::string reason, Inbox& inbox) const {
  inbox.push_back({.connection = connection_, .loss = std::move(reason)});
  return State::kLost;
}

}  // namespace kvstore
