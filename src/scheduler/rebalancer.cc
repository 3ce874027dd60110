#include "scheduler/rebalancer.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/memory_limits.h"

namespace kvstore {
namespace {

constexpr Duration kBetweenMoveRetries = std::chrono::seconds(1);

}  // namespace

void Rebalancer::NoteServersChanged(Instant now) {
  moving_ = true;
  if (!balancing_since_) balancing_since_ = now;
  if (!rebuilding_since_ && FewestCopies(map_) < map_.replicas()) rebuilding_since_ = now;
}

void Rebalancer::NoteFailover(int promoted_shards, Instant now) {
  promoting_ = {map_.version().number() + 1, promoted_shards, now};
  NoteServersChanged(now);
}

Loads Rebalancer::WithReports(Loads loads) const {
  for (const auto& [key, node] : job_.nodes.Of(Role::kServer)) {
    if (node->slot) loads.Add(map_, *node->slot, node->heartbeat.stats().memory());
  }
  return loads;
}

// Shards move only when every server is in sync under the map. So no server can miss that it was
// deposed and promoted again, and nothing that it sent as the primary is still on its way by then.
bool Rebalancer::Step(Instant now) {
  LogPromotion(now);
  const auto unsettled = [&](const proto::NodeSlot& slot) {
    const NodeTable::Entry* node = job_.nodes.Find(slot.node().incarnation());
    return IsLive(slot) &&
           (node == nullptr || FromProto(node->heartbeat.settled()) != FromProto(map_.version()));
  };
  if (!moving_ || servers_.Any(map_.servers(), unsettled)) return false;
  // Shards look smaller during a Load than they will be, so their copies might not fit afterwards.
  WatchForLoad();
  if (sizes_are_stale_) {
    sizes_are_stale_ = barriers_.LoadIsUnfinished();
    if (!sizes_are_stale_) maps_.Publish(now);
    return false;
  }

  last_move_ = MoveShards(map_, WithReports({}));
  moving_ = last_move_.changed;
  next_move_retry_ = now + kBetweenMoveRetries;
  if (moving_) NoteServersChanged(now);
  std::vector<ServerId> drained;
  for (const ServerId server : LiveServers(map_)) {
    proto::NodeSlot& slot = *map_.mutable_servers(server);
    if (slot.state() != proto::NodeSlot::DRAINING) continue;
    if (HoldsShards(map_, server)) {
      // If the others can take no more, the drain has failed, and the server gets its shards back.
      if (!last_move_.changed) slot.set_state(proto::NodeSlot::PRESENT);
      moving_ = true;
      continue;
    }
    job_.effects.notices.push_back(Describe(Role::kServer, slot) + " is drained, and leaves");
    job_.Vacate(slot, proto::NodeSlot::LEFT);
    drained.push_back(server);
  }
  LogMove(now);
  if (moving_ || !drained.empty()) maps_.Publish(now);
  for (const ServerId server : drained)
    job_.nodes.Remove(*job_.nodes.Find(map_.servers(server).node().incarnation()));
  return true;
}

bool Rebalancer::Retry(Instant now) {
  const bool is_due = moving_ ? sizes_are_stale_ : last_move_.cramped && now >= next_move_retry_;
  moving_ |= is_due;
  return is_due && Step(now);
}

bool Rebalancer::StartDrain(Peer from, const proto::Control& request, Instant now) {
  const int rank = request.drain().rank();
  std::optional<ServerId> target;
  std::vector<int> others;
  for (const ServerId server : LiveServers(map_)) {
    const proto::NodeSlot& slot = map_.servers(server);
    if (slot.rank() == rank) target = server;
    if (slot.rank() != rank && slot.state() == proto::NodeSlot::PRESENT)
      others.push_back(slot.rank());
  }
  if (!target) {
    std::ranges::sort(others);
    const absl::Status unknown =
        absl::NotFoundError(absl::StrFormat("the job has no server %d. Name one of its own: %s.",
                                            rank, DescribeRanks(Role::kServer, others)));
    job_.Send(from, ReplyTo(request.request_id(), unknown));
    return false;
  }
  drains_.push_back({from, request.request_id(), *target});
  if (!others.empty()) {
    map_.mutable_servers(*target)->set_state(proto::NodeSlot::DRAINING);
    job_.effects.notices.push_back("draining " + Describe(Role::kServer, map_.servers(*target)));
    NoteServersChanged(now);
    maps_.Publish(now);
  }
  return true;
}

void Rebalancer::AnswerDrains() {
  std::erase_if(drains_, [&](const Drain& drain) {
    const proto::NodeSlot& slot = map_.servers(drain.server);
    if (slot.state() == proto::NodeSlot::DRAINING) return false;
    const absl::Status last = absl::FailedPreconditionError(absl::StrFormat(
        "%s the shards of server %d. Start one first.",
        LiveServers(map_).size() > 1 && last_move_.cramped ? "the other servers have no room for"
                                                           : "no other server could take",
        slot.rank()));
    job_.Send(drain.peer, ReplyTo(drain.request, IsLive(slot) ? last : absl::OkStatus()));
    return true;
  });
}

// The promotion is over when every server has adopted a map without the dead.
void Rebalancer::LogPromotion(Instant now) {
  if (!promoting_) return;
  MapVersion adopted = FromProto(map_.version());
  for (const auto& [key, node] : job_.nodes.Of(Role::kServer)) {
    if (node->slot) adopted = std::min(adopted, FromProto(node->heartbeat.adopted()));
  }
  if (adopted.number < promoting_->map_number) return;
  job_.effects.notices.push_back(absl::StrFormat("promoted the backups of %d shards in %s",
                                                 promoting_->shards,
                                                 FormatMilliseconds(now - promoting_->since)));
  promoting_.reset();
}

// The shards have taken a step, or have reached their places if they are no longer `moving_`.
void Rebalancer::LogMove(Instant now) {
  const bool degraded = FewestCopies(map_) < map_.replicas();
  if (rebuilding_since_ && !degraded) {
    job_.effects.notices.push_back("every shard has 2 copies again: rebuilt in " +
                                   FormatMilliseconds(now - *rebuilding_since_));
  }
  if (!degraded || !moving_) rebuilding_since_.reset();
  if (moving_ || !balancing_since_) return;
  if (last_move_.unplaced_bytes > 0) {
    job_.effects.warnings.push_back(absl::StrFormat(
        "%d shards keep one copy, since the servers have no room for %s more. Start another "
        "server, or one more death could end the job.",
        std::ranges::count(map_.backup(), kNoServer), FormatMebibytes(last_move_.unplaced_bytes)));
  } else if (degraded) {
    job_.effects.warnings.emplace_back(
        "one server is left, so each shard has one copy. Start another server, or its death will "
        "end the job.");
  } else {
    job_.effects.notices.push_back(
        absl::StrFormat("the shards are balanced over %d server(s), after %s",
                        LiveServers(map_).size(), FormatMilliseconds(now - *balancing_since_)));
  }
  balancing_since_.reset();
}

}  // namespace kvstore
