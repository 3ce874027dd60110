#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "node/event_loop.h"

namespace kvstore {

// Indices of a loop's vans.
struct LinkVans {
  std::size_t network = 0;
  std::optional<std::size_t> shm;
};

struct DialledLink {
  std::string address;
  std::string shm_address;
  // Whether the current or next attempt goes through shared memory.
  bool shm = false;
  // Set from the start of an attempt. The link is up once the peer has accepted its Attach.
  std::optional<Peer> peer;
  bool up = false;
  Instant connect_at;
  std::string error = "no answer";
};

// Makes an event loop's outgoing connections to other nodes: through shared memory if that
// connects, which it does only within a host, and otherwise through the network van. It retries
// until a link is up or removed. ServerLinks and the ps-lite layer's Links subclass it, with a
// `Link` that extends DialledLink, and keep the deadlines. Used on the loop's thread.
template <typename Link>
class Dialer {
 public:
  virtual ~Dialer() = default;

  // Makes the attempts that are due. Returns when the next is.
  Instant KeepConnecting(Instant now) {
    Instant next = Instant::max();
    if (unconnected_ == 0) return next;
    for (auto& [id, link] : links_) {
      if (!link.peer && now >= link.connect_at) Connect(id, link);
      if (!link.peer) next = std::min(next, link.connect_at);
    }
    return next;
  }

  // Ignores a connection that is not one of these links'.
  void OnLost(Peer peer, const absl::Status& reason, Instant now) {
    const auto entry = id_at_.find(peer);
    if (entry == id_at_.end()) return;
    const int id = entry->second;
    Link& link = links_.at(id);
    const bool broke = link.up && peer == link.peer;
    link.error = std::string(reason.message());
    Disconnect(id, link);
    if (broke) return OnBroken(id, link, now);
    // After a failed attempt through shared memory, the network is tried at once.
    if (!std::exchange(link.shm, false)) RetryLater(id, link, now);
  }

 protected:
  static constexpr Duration kRetryPause = std::chrono::milliseconds(100);
  // A node in the map is known to be listening: only name services and forwarders can be late.
  static constexpr Duration kLongestFirstConnect = std::chrono::seconds(60);

  // `loop` outlives this.
  Dialer(EventLoop& loop, LinkVans vans) : loop_(loop), vans_(vans) {}

  // Returns the Attach request with which a new connection introduces itself.
  virtual proto::Attach OnDialled(int id, Peer peer) = 0;
  virtual void OnUp(int id, Link& link) = 0;
  // A link that was up has lost its connection. It is dialled again at its `connect_at`.
  virtual void OnBroken(int id, Link& link, Instant now) = 0;
  virtual void OnAttemptFailed(int /*id*/, Link& /*link*/, Instant /*now*/) {}

  // `id` must have no link yet. The next KeepConnecting dials it.
  Link& AddLink(int id, const proto::Node& node) {
    Link& link = links_[id];
    link.address = node.address();
    link.shm_address = node.shm_address();
    link.shm = vans_.shm && !link.shm_address.empty();
    ++unconnected_;
    return link;
  }

  void RemoveLink(int id) {
    Disconnect(id, links_.at(id));
    links_.erase(id);
    --unconnected_;
  }

  virtual void Disconnect(int /*id*/, Link& link) {
    if (!link.peer) return;
    id_at_.erase(*link.peer);
    loop_.Disconnect(*std::exchange(link.peer, std::nullopt));
    link.up = false;
    ++unconnected_;
  }

  EventLoop& loop_;
  LinkVans vans_;
  std::map<int, Link> links_;
  std::map<Peer, int> id_at_;

 private:
  void Connect(int id, Link& link) {
    link.peer = link.shm ? loop_.Connect(*vans_.shm, link.shm_address)
                         : loop_.Connect(vans_.network, link.address);
    --unconnected_;
    id_at_[*link.peer] = id;
    proto::Control request;
    *request.mutable_attach() = OnDialled(id, *link.peer);
    request.mutable_attach()->set_server(id);
    // A link is disconnected before it is erased, and that drops this callback.
    loop_.Request(*link.peer, request, [this, id, &link](const auto& reply) {
      link.up = reply.ok();
      if (link.up) return OnUp(id, link);
      link.error = std::string(reply.status().message());
      Disconnect(id, link);
      RetryLater(id, link, loop_.Now());
    });
  }

  void RetryLater(int id, Link& link, Instant now) {
    link.connect_at = now + kRetryPause;
    OnAttemptFailed(id, link, now);
  }

  std::size_t unconnected_ = 0;
};

}  // namespace kvstore
