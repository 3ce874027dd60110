#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "node/event_loop.h"
#include "protocol/job_map.h"

namespace kvstore {

// Keeps the rule that fencing rests on: no message reaches a node whose map is older than its
// sender's. A lane that adopts a map sends only the version on each connection, and holds back all
// else until the peer has that map too. The scheduler is sending it to every node just then, so a
// peer asks for the map itself only if that copy is late. Each Lane has one, on its thread.
class MapExchange {
 public:
  using Offer = std::function<void(const std::shared_ptr<const JobMap>&)>;

  // `offer` gets the newer maps that peers send. `loop` outlives this.
  MapExchange(EventLoop& loop, std::shared_ptr<const JobMap> map, Offer offer)
      : loop_(loop), map_(std::move(map)), offer_(std::move(offer)) {}

  const std::shared_ptr<const JobMap>& map() const { return map_; }
  // The caller must then announce the map on every connection, before it sends anything there.
  void SetMap(std::shared_ptr<const JobMap> map);
  void Announce(Peer peer);

  // Returns nothing if the message is not about maps, and otherwise as EventLoop::Handler does.
  std::optional<absl::Status> OnControl(Peer from, const proto::Control& message, Instant now);
  // Asks one peer at a time for a map that is late. Returns when it will ask the next.
  Instant AskIfLate(Instant now);

 private:
  // A peer's announcement of a map that this lane lacks.
  struct Notice {
    Peer from;
    MapVersion version;
    bool asked = false;
  };

  void Acknowledge(Peer peer, MapVersion version);

  EventLoop& loop_;
  std::shared_ptr<const JobMap> map_;
  const Offer offer_;
  std::deque<Notice> notices_;
  Instant ask_at_ = Instant::max();
};

}  // namespace kvstore
