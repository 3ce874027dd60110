#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/config.h"
#include "base/progress_timer.h"
#include "node/dialer.h"
#include "node/map_exchange.h"
#include "node/node_context.h"

namespace kvstore {

struct ServerLink : DialledLink {
  bool was_up = false;
  // The link was disconnected for its silence, and no attempt has failed since.
  bool replaced = false;
  // The scheduler has been told that the link is down.
  bool reported = false;
  // A second connection, which tests the network and can be made even while the server is busy.
  std::optional<Peer> probe;
  Instant probe_at;
  Instant last_contact;
  // Counts from when the server was last heard from, or had nothing to answer.
  ProgressTimer silence;
};

// A lane's connections to the (other) servers of its map. It dials again when one breaks, announces
// maps on each, and keeps the deadline of whatever the lane awaits from a server. Each Lane owns
// one, and uses it on its loop's thread.
class ServerLinks final : public Dialer<ServerLink> {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // `window` is how many bytes in flight suit this link.
    virtual void OnLinkUp(ServerId server, std::uint64_t window) = 0;
    // What was in flight may or may not have arrived.
    virtual void OnLinkDown(ServerId server) = 0;
    virtual bool Awaits(ServerId server) = 0;
    // For a message: what is awaited, such as "key 'w'".
    virtual std::string DescribeAwaited(ServerId server) = 0;
  };

  // The references outlive this.
  ServerLinks(NodeContext& node, int lane, EventLoop& loop, LinkVans vans, MapExchange& maps,
              Owner& owner)
      : Dialer(loop, vans), node_(node), lane_(lane), maps_(maps), owner_(owner) {}

  // To be called when the MapExchange has a new map, before anything is sent under it.
  void OnMap(Instant now);
  // Keeps the deadlines, at each tick. Returns whether anything is awaited.
  bool CheckSilences(Instant now);

  // These two know only links that are up.
  std::optional<ServerId> ServerAt(Peer peer) const;
  std::optional<Peer> PeerOf(ServerId server) const;
  // Also knows probes, and connections that are still being made.
  bool Has(Peer peer) const { return id_at_.contains(peer); }
  bool AllUp() const;
  bool IsSharedMemory(Peer peer) const { return peer.van == vans_.shm; }
  void NoteHeard(ServerId server, Instant now);

 private:
  using Link = ServerLink;

  proto::Attach OnDialled(ServerId server, Peer peer) override;
  void OnUp(ServerId server, Link& link) override;
  void OnBroken(ServerId /*server*/, Link& link, Instant now) override { link.last_contact = now; }
  void OnAttemptFailed(ServerId server, Link& link, Instant now) override;
  void Disconnect(ServerId server, Link& link) override;

  std::uint64_t WindowOf(ServerId server, const Link& link) const;
  void EndProbe(Link& link);
  bool JobIsGone(Instant now) const;
  void Probe(ServerId server, Link& link, Instant now);
  std::string CannotReach(ServerId server, const Link& link) const;
  std::string DescribeSilence(ServerId server, const Link& link, Instant now);
  std::string SelfName() const;

  NodeContext& node_;
  const Config& config_ = node_.config;
  const NodeId self_ = node_.self;
  SchedulerClient& scheduler_client_ = node_.scheduler_client;
  const int lane_;
  MapExchange& maps_;
  Owner& owner_;
  std::shared_ptr<const JobMap> map_;
  std::uint64_t attempts_ = 0;
};

}  // namespace kvstore
