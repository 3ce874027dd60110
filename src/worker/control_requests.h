#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "node/handoff.h"
#include "node/server_links.h"

namespace kvstore {

// A lane's unanswered control requests to servers. Each is sent again on a new connection, and to
// another server if all that were asked have gone, so it must be harmless to repeat. ClientLane
// owns it, and uses it on the lane's thread.
class ControlRequests {
 public:
  enum class Whom { kAllServers, kOneServer };
  struct Replies {
    // One from each asked server that is still in the job. There is at least one.
    std::vector<proto::Control> replies;
    MapVersion asked_under;
  };
  // Gets the replies, or the first error among them.
  using Giver = Handoff<Replies>::Giver;

  // The references outlive this.
  ControlRequests(EventLoop& loop, ServerLinks& links) : loop_(loop), links_(links) {}

  void Ask(proto::Control request, Whom whom, std::shared_ptr<Giver> giver, const JobMap& map);
  void SetMap(const JobMap& map);
  void OnLinkUp(ServerId server);
  bool Awaits(ServerId server) const;
  void DropAll() { open_.clear(); }

 private:
  struct Request {
    proto::Control request;
    Whom whom;
    std::shared_ptr<Giver> giver;
    MapVersion asked_under;
    std::map<ServerId, std::optional<absl::StatusOr<proto::Control>>> replies;

    bool Awaits(ServerId server) const { return replies.contains(server) && !replies.at(server); }
  };

  void SendToServers(Request& open, const JobMap& map);
  void Send(Request& open, ServerId server);
  void AnswerComplete();

  EventLoop& loop_;
  ServerLinks& links_;
  std::list<Request> open_;
};

}  // namespace kvstore
