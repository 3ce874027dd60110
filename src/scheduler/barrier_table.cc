#include "scheduler/barrier_table.h"

#include <utility>

namespace kvstore {
namespace {

bool InGroup(std::uint32_t roles, Role role) {
  return (roles & static_cast<std::uint32_t>(role)) != 0;
}

Envelope::Shared Share(const proto::Barrier& barrier) {
  proto::Control message;
  *message.mutable_barrier() = barrier;
  return Envelope::Share(message);
}

}  // namespace

absl::Status BarrierTable::Record(NodeId node, Peer from, const proto::Control& request,
                                  Instant now) {
  const proto::BarrierRequest& call = request.barrier_request();
  if (!InGroup(call.group(), node.role))
    return absl::InvalidArgumentError("it is for another group");
  Group& group = groups_[call.group()];
  const Arrival arrival{from, request.request_id(), call};
  if (call.epoch() == group.epoch()) {
    // A request from a broken connection can arrive after its repetition on the next connection.
    const auto [latest, is_new] = group.arrivals.try_emplace(node, arrival);
    if (arrival.request > latest->second.request) latest->second = arrival;
    if (is_new) group.timer.NoteProgress(now);
  } else if (group.last && call.epoch() + 1 == group.epoch()) {
    effects_.messages.push_back({from, ReplyTo(arrival.request), Share(*group.last)});
  } else if (call.epoch() > group.epoch()) {
    return absl::InternalError(Describe(node) + " has passed a barrier unknown to the scheduler");
  }
  return absl::OkStatus();
}

void BarrierTable::Pass(Group& group, proto::Barrier result) {
  group.last = std::move(result);
  const Envelope::Shared encoded = Share(*group.last);
  for (const auto& [node, arrival] : std::exchange(group.arrivals, {}))
    effects_.messages.push_back({arrival.peer, ReplyTo(arrival.request), encoded});
}

void BarrierTable::Withdraw(NodeId node) {
  for (auto& [roles, group] : groups_) group.arrivals.erase(node);
}

void BarrierTable::NoteProgress(NodeId node, Instant now) {
  for (auto& [roles, group] : groups_) {
    if (InGroup(roles, node.role) && !group.arrivals.contains(node)) group.timer.NoteProgress(now);
  }
}

void BarrierTable::Recall(const proto::Barrier& barrier) {
  Group& group = groups_[barrier.group()];
  if (barrier.epoch() >= group.epoch()) group.last = barrier;
}

void BarrierTable::ForgetRecalled() {
  for (auto& [roles, group] : groups_) group = {};
}

void BarrierTable::AddLastTo(proto::Welcome& welcome) const {
  for (const auto& [roles, group] : groups_) {
    if (group.last) *welcome.add_barriers() = *group.last;
  }
}

}  // namespace kvstore
