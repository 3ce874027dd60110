#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "node/handoff.h"
#include "node/server_links.h"

namespace kvstore {

// Control requests to servers. Each is asked again on a new connection, and of another server if
// all that were asked have gone: so it must be harmless to repeat. Used on the loop's thread.
class ControlRequests {
 public:
  enum class Whom { kAllServers, kOneServer };
  struct Replies {
    // From those of the asked servers that are still in the job; at least one.
    std::vector<proto::Control> replies;
    MapVersion asked_under;
  };
  // Gets the replies, or the first refusal among them.
  using Giver = Handoff<Replies>::Giver;

  // The references outlive this.
  ControlRequests(EventLoop& loop, ServerLinks& links) : loop_(loop), links_(links) {}

  void Ask(proto::Control request, Whom whom, std::shared_ptr<Giver> giver, const JobMap& map);
  void SetMap(const JobMap& map);
  void OnLinkUp(ServerId server);
  bool Awaits(ServerId server) const;
  void DropAll() { open_.clear(); }

 private:
  struct Question {
    proto::Control request;
    Whom whom;
    std::shared_ptr<Giver> giver;
    MapVersion asked_under;
    std::map<ServerId, std::optional<absl::StatusOr<proto::Control>>> replies;
  };

  void Address(Question& question, const JobMap& map);
  void Put(Question& question, ServerId server);
  void AnswerComplete();

  EventLoop& loop_;
  ServerLinks& links_;
  std::list<Question> open_;
};

}  // namespace kvstore
