#include "van/zmq_listener.h"

#include <utility>

namespace kvstore {
namespace {

// The ROUTER learns of a death moments after its monitor. The delay doubles, so a living suspect
// gets a few dozen probes in all.
constexpr std::chrono::microseconds kFirstProbeDelay{250};

constexpr int kListenerEvents =
    ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;

}  // namespace

ZmqListener::ZmqListener(zmq::context_t& context, const std::optional<CurveKeys>& keys,
                         Poller& poller, Poller::Tag tag, const std::string& address,
                         std::function<Van::Connection()> new_connection)
    : new_connection_(std::move(new_connection)),
      socket_(context, zmq::socket_type::router, kListenerEvents, poller, tag),
      probe_watch_(poller, probe_alarm_.fd(), tag) {
  Endpoint bound = ParseListenAddress(address);
  bound.port = socket_.Bind(bound, keys);
  address_ = bound.ToString();
}

void ZmqListener::Send(Van::Connection to, Frames frames) {
  if (const auto found = routing_ids_.find(to); found != routing_ids_.end()) {
    socket_.SendTo(found->second, std::move(frames));  // The monitor reports a loss.
  }
}

void ZmqListener::Disconnect(Van::Connection connection) {
  Send(connection, SignalFrames(ZmqKind::kGoodbye));
  routing_ids_.erase(connection);
}

bool ZmqListener::Collect(Inbox& inbox) {
  bool probe = probe_alarm_.Rang();
  while (const std::optional<ZmqSocket::Event> event = socket_.NextEvent()) {
    if (event->type != ZMQ_EVENT_DISCONNECTED) {
      refusals_.Note("the peer's secret is not this node's, or it is no kvstore node.");
      continue;
    }
    ++unexplained_closes_[event->fd];
    probe_delay_ = kFirstProbeDelay;
    probe = true;
  }
  const std::vector<std::string> dead = probe ? Probe() : std::vector<std::string>();
  // A dead peer's last messages are known to have been read only when the ROUTER is empty.
  for (int count = 0; !dead.empty() || count < kMessagesPerTurn; ++count) {
    std::optional<Frames> frames = socket_.Receive();
    if (!frames) {
      for (const std::string& routing_id : dead) RemoveDeadPeer(routing_id, inbox);
      return false;
    }
    Accept(*std::move(frames), inbox);
  }
  return true;
}

void ZmqListener::Accept(Frames frames, Inbox& inbox) {
  const auto [entry, is_new] = peers_.try_emplace(frames.front().to_string());
  auto& [routing_id, peer] = *entry;
  if (is_new) {
    peer = {.connection = new_connection_(), .fd = zmq_msg_get(frames.back().handle(), ZMQ_SRCFD)};
    routing_ids_.emplace(peer.connection, routing_id);
    if (IsSuspect(peer)) {  // It may have come and gone since the last poll.
      probe_delay_ = kFirstProbeDelay;
      probe_alarm_.Set(probe_delay_);
    }
  }
  if (!IsOpen(peer)) return;

  frames.erase(frames.begin());
  if (ZmqKindOf(frames) != (is_new ? ZmqKind::kHello : ZmqKind::kMessage)) {
    Disconnect(peer.connection);
    if (!peer.announced) return;
    inbox.push_back({.connection = peer.connection,
                     .loss = "the peer sent a malformed frame. Run one version on every node."});
  } else if (!is_new) {
    peer.announced = true;
    inbox.push_back({.connection = peer.connection, .frames = std::move(frames)});
  }
}

std::vector<std::string> ZmqListener::Probe() {
  std::vector<std::string> dead;
  bool suspects_remain = false;
  for (const auto& [routing_id, peer] : peers_) {
    if (!IsSuspect(peer)) continue;
    if (socket_.SendTo(routing_id, SignalFrames(ZmqKind::kProbe))) {
      suspects_remain = true;
    } else {
      dead.push_back(routing_id);
    }
  }
  if (suspects_remain) {
    probe_alarm_.Set(probe_delay_);
    probe_delay_ *= 2;
  }
  return dead;
}

void ZmqListener::RemoveDeadPeer(const std::string& routing_id, Inbox& inbox) {
  const Peer peer = peers_.extract(routing_id).mapped();
  --unexplained_closes_[peer.fd];
  if (peer.announced && IsOpen(peer)) {
    inbox.push_back(
        {.connection = peer.connection, .loss = "the peer closed the connection or died"});
  }
  routing_ids_.erase(peer.connection);
}

bool ZmqListener::IsSuspect(const Peer& peer) const {
  const auto closes = unexplained_closes_.find(peer.fd);
  return closes != unexplained_closes_.end() && closes->second > 0;
}

}  // namespace kvstore
