#include "worker/control_requests.h"

#include <algorithm>
#include <utility>

namespace kvstore {

void ControlRequests::Ask(proto::Control request, Whom whom, std::shared_ptr<Giver> giver,
                          const JobMap& map) {
  Address(open_.emplace_back(Question{std::move(request), whom, std::move(giver)}), map);
}

void ControlRequests::Address(Question& question, const JobMap& map) {
  question.asked_under = map.version();
  for (const ServerId server : LiveServers(map.proto())) {
    question.replies[server] = std::nullopt;
    Put(question, server);
    if (question.whom == Whom::kOneServer) break;
  }
}

// A question stays open until the reply has come, or the connection and its callback are gone.
void ControlRequests::Put(Question& question, ServerId server) {
  const std::optional<Peer> peer = links_.PeerOf(server);
  if (!peer) return;
  loop_.Request(*peer, question.request,
                [this, &question, server](absl::StatusOr<proto::Control> reply) {
                  links_.NoteHeard(server, loop_.Now());
                  question.replies[server] = std::move(reply);
                  AnswerComplete();
                });
}

void ControlRequests::SetMap(const JobMap& map) {
  for (Question& question : open_) {
    std::erase_if(question.replies, [&](const auto& each) { return !map.Serves(each.first); });
    if (question.replies.empty()) Address(question, map);
  }
  AnswerComplete();
}

void ControlRequests::OnLinkUp(ServerId server) {
  for (Question& question : open_) {
    const auto asked = question.replies.find(server);
    if (asked != question.replies.end() && !asked->second) Put(question, server);
  }
}

bool ControlRequests::Awaits(ServerId server) const {
  return std::ranges::any_of(open_, [&](const Question& question) {
    const auto asked = question.replies.find(server);
    return asked != question.replies.end() && !asked->second;
  });
}

void ControlRequests::AnswerComplete() {
  open_.remove_if([](Question& question) {
    if (std::ranges::any_of(question.replies, [](const auto& each) { return !each.second; }))
      return false;
    Replies all{.asked_under = question.asked_under};
    absl::Status refusal;
    for (auto& [server, reply] : question.replies) {
      refusal.Update(reply->status());
      if (reply->ok()) all.replies.push_back(std::move(**reply));
    }
    question.giver->Set(refusal.ok() ? absl::StatusOr<Replies>(std::move(all)) : refusal);
    return true;
  });
}

}  // namespace kvstore
