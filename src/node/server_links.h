#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/config.h"
#include "base/progress_timer.h"
#include "node/event_loop.h"
#include "node/map_exchange.h"
#include "node/node_context.h"

namespace kvstore {

// A lane's connections to the (other) servers of its map: through shared memory if that connects,
// which it does only within a host, and otherwise through the network van. It dials again when one
// breaks, announces maps, and keeps the deadline of whatever is awaited. Used on the loop's thread.
class ServerLinks {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // `window` is how many bytes on their way suit this link.
    virtual void OnLinkUp(ServerId server, std::uint64_t window) = 0;
    // What was on its way may or may not have arrived.
    virtual void OnLinkDown(ServerId server) = 0;
    virtual bool Awaits(ServerId server) = 0;
    // For a message: what is awaited, such as "key 'w'".
    virtual std::string DescribeAwaited(ServerId server) = 0;
  };

  struct Vans {
    std::size_t network = 0;
    std::optional<std::size_t> shm;
  };

  // The references outlive this.
  ServerLinks(NodeContext& node, int lane, EventLoop& loop, Vans vans, MapExchange& maps,
              Owner& owner)
      : node_(node), lane_(lane), loop_(loop), vans_(vans), maps_(maps), owner_(owner) {}

  // To be called when the exchange has a new map, before anything is sent under that.
  void OnMap(Instant now);
  // Makes the attempts that are due. Returns when the next is.
  Instant KeepConnecting(Instant now);
  // Returns whether anything is awaited.
  bool CheckSilences(Instant now);
  void OnLost(Peer peer, const absl::Status& reason, Instant now);

  // Only for links that are up.
  std::optional<ServerId> ServerAt(Peer peer) const;
  // Also for those that are being made.
  bool Has(Peer peer) const { return server_at_.contains(peer); }
  std::optional<Peer> PeerOf(ServerId server) const;
  bool AllUp() const;
  bool IsSharedMemory(Peer peer) const { return peer.van == vans_.shm; }
  void NoteHeard(ServerId server, Instant now);

 private:
  struct Link {
    bool shm = false;
    std::optional<Peer> peer;
    bool up = false;
    bool was_up = false;
    // It was hung up for its silence, and no attempt has failed since.
    bool replaced = false;
    // The scheduler has been told that it is down.
    bool reported = false;
    Instant connect_at;
    // A second connection, which can be made even while the server is busy.
    std::optional<Peer> probe;
    Instant probe_at;
    Instant last_contact;
    std::string error = "no answer";
    // Since the server was last heard from, or had nothing to answer.
    ProgressTimer silence;
  };

  void Connect(ServerId server, Link& link);
  std::uint64_t WindowOf(ServerId server, const Link& link) const;
  void Disconnect(ServerId server, Link& link);
  void EndProbe(Link& link);
  void OnAttemptFailed(ServerId server, Link& link, Instant now);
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
  EventLoop& loop_;
  const Vans vans_;
  MapExchange& maps_;
  Owner& owner_;
  std::shared_ptr<const JobMap> map_;
  std::map<ServerId, Link> links_;
  // Probes too.
  std::map<Peer, ServerId> server_at_;
  std::size_t unconnected_ = 0;
  std::uint64_t attempts_ = 0;
};

}  // namespace kvstore
