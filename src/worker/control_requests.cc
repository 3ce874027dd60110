#include "worker/control_requests.h"

#include <algorithm>
#include <utility>

namespace kvstore {

void ControlRequests::Ask(proto::Control request, Whom whom, std::shared_ptr<Giver> giver,
                          const JobMap& map) {
  SendToServers(open_.emplace_back(Request{std::move(request), whom, std::move(giver)}), map);
}

void ControlRequests::SendToServers(Request& open, const JobMap& map) {
  open.asked_under = map.version();
  for (const ServerId server : LiveServers(map.proto())) {
    open.replies[server] = std::nullopt;
    Send(open, server);
    if (open.whom == Whom::kOneServer) break;
  }
}

// The callback's reference is safe: a request stays in `open_` until the reply has come, or the
// connection and its callback are gone.
void ControlRequests::Send(Request& open, ServerId server) {
  const std::optional<Peer> peer = links_.PeerOf(server);
  if (!peer) return;
  loop_.Request(*peer, open.request, [this, &open, server](absl::StatusOr<proto::Control> reply) {
    links_.NoteHeard(server, loop_.Now());
    open.replies[server] = std::move(reply);
    AnswerComplete();
  });
}

void ControlRequests::SetMap(const JobMap& map) {
  for (Request& open : open_) {
    std::erase_if(open.replies, [&](const auto& each) { return !map.Serves(each.first); });
    if (open.replies.empty()) SendToServers(open, map);
  }
  AnswerComplete();
}

void ControlRequests::OnLinkUp(ServerId server) {
  for (Request& open : open_) {
    if (open.Awaits(server)) Send(open, server);
  }
}

bool ControlRequests::Awaits(ServerId server) const {
  return std::ranges::any_of(open_, [&](const Request& open) { return open.Awaits(server); });
}

void ControlRequests::AnswerComplete() {
  open_.remove_if([](Request& open) {
    if (std::ranges::any_of(open.replies, [](const auto& each) { return !each.second; }))
      return false;
    Replies all{.asked_under = open.asked_under};
    absl::Status refusal;
    for (auto& [server, reply] : open.replies) {
      refusal.Update(reply->status());
      if (reply->ok()) all.replies.push_back(std::move(**reply));
    }
    open.giver->Set(refusal.ok() ? absl::StatusOr<Replies>(std::move(all)) : refusal);
    return true;
  });
}

}  // namespace kvstore
