#include "node/map_exchange.h"

#include <algorithm>
#include <utility>

namespace kvstore {
namespace {

// About what a scheduler takes to reach a few hundred nodes.
constexpr Duration kTimeForAMap = std::chrono::milliseconds(20);

}  // namespace

void MapExchange::SetMap(std::shared_ptr<const JobMap> map) {
  map_ = std::move(map);
  std::erase_if(notices_, [&](const Notice& notice) {
    if (map_->version() < notice.version) return false;
    Acknowledge(notice.from, notice.version);
    return true;
  });
  if (notices_.empty()) ask_at_ = Instant::max();
}

void MapExchange::Announce(Peer peer) {
  proto::Control notice;
  *notice.mutable_have_map() = map_->notice();
  loop_.Hold(peer);
  loop_.SendAhead(peer, Encode(notice));
}

// Every message about maps is sent ahead, since both ends of a connection may be holding back.
void MapExchange::Acknowledge(Peer peer, MapVersion version) {
  proto::Control adopted;
  *adopted.mutable_map_adopted() = ToProto(version);
  loop_.SendAhead(peer, Encode(adopted));
}

std::optional<absl::Status> MapExchange::OnControl(Peer from, const proto::Control& message,
                                                   Instant now) {
  switch (message.body_case()) {
    case proto::Control::kHaveMap: {
      const MapVersion version = FromProto(message.have_map().version());
      // A node of another job goes on to attach, and is then told why it cannot.
      if (version <= map_->version() || message.have_map().job_id() != map_->proto().job_id()) {
        Acknowledge(from, version);
      } else {
        std::erase_if(notices_, [&](const Notice& earlier) { return earlier.from == from; });
        notices_.push_back({from, version});
        ask_at_ = std::min(ask_at_, now + kTimeForAMap);
      }
      return absl::OkStatus();
    }
    case proto::Control::kMapAdopted:
      if (FromProto(message.map_adopted()) == map_->version()) loop_.Release(from);
      return absl::OkStatus();
    case proto::Control::kSendMap:
      // Only a peer to which a map has been announced may have it.
      if (loop_.Holds(from)) loop_.SendAhead(from, map_->message());
      return absl::OkStatus();
    case proto::Control::kMap: {
      if (!map_->Precedes(message.map())) return absl::OkStatus();
      const auto map = JobMap::FromProto(message.map());
      if (map.ok()) offer_(*map);
      return map.status();
    }
    default:
      return std::nullopt;
  }
}

Instant MapExchange::AskIfLate(Instant now) {
  if (now < ask_at_) return ask_at_;
  const auto next = std::ranges::find(notices_, false, &Notice::asked);
  if (next == notices_.end()) return ask_at_ = Instant::max();
  next->asked = true;
  proto::Control request;
  request.mutable_send_map();
  loop_.SendAhead(next->from, Encode(request));
  return ask_at_ = now + kTimeForAMap;
}

}  // namespace kvstore
