#include "scheduler/recovery.h"

#include <algorithm>

#include "base/status.h"

namespace kvstore {

absl::Status Recovery::Hear(std::uint64_t incarnation, const proto::JobMap& map) {
  if (newest_ && map.job_id() != newest().job_id()) return OfAnotherJob();
  const bool same = newest_ && FromProto(map.version()) == newest_->version();
  const auto parsed = same ? newest_ : JobMap::FromProto(map);
  KV_RETURN_IF_ERROR(parsed.status());
  by_incarnation_[incarnation] = *parsed;
  if (!newest_ || newest_->Precedes(map)) newest_ = *parsed;
  return absl::OkStatus();
}

bool Recovery::HeardAll(NodeTable& nodes) {
  const auto unheard = [&](const proto::NodeSlot& slot) {
    const std::uint64_t incarnation = slot.node().incarnation();
    return IsLive(slot) && nodes.Find(incarnation) == nullptr && !SaidGoodbye(nodes, incarnation);
  };
  return !server_.IsAmong(newest().servers(), unheard) &&
         !worker_.IsAmong(newest().workers(), unheard);
}

bool Recovery::IsSupersededBy(const proto::JobMap& map) const {
  return map.job_id() != newest().job_id() && map.version().term() > newest().version().term();
}

bool Recovery::HasSlotFor(const NodeTable::Entry& node) const {
  return FindSlot(newest(), node.role(), node.incarnation()).has_value();
}

std::optional<std::string> Recovery::FindDoubt(NodeTable& nodes) const {
  const auto has_come = [&](const proto::NodeSlot& slot) {
    return IsLive(slot) && nodes.Find(slot.node().incarnation()) != nullptr;
  };
  bool needs_servers = false;
  for (const proto::NodeSlot& slot : newest().workers()) {
    if (!IsLive(slot) || SaidGoodbye(nodes, slot.node().incarnation())) continue;
    needs_servers = true;
    if (!has_come(slot) && newest_->on_worker_death() == WorkerPolicy::kFail)
      return Describe(Role::kWorker, slot) + " has not";
  }
  if (!CheckBarriersAreKnown(nodes).ok()) return "none of its workers has";
  if (!needs_servers) return std::nullopt;
  for (int shard = 0; shard < newest().primary_size(); ++shard) {
    const Copies copies = CopiesOf(newest(), shard);
    const proto::NodeSlot& primary = newest().servers(copies.primary);
    if (has_come(primary)) continue;
    if (copies.backup == kNoServer || !has_come(newest().servers(copies.backup)))
      return Describe(Role::kServer, primary) + " has not, nor has another copy of its shards";
  }
  for (const NodeTable::Entry& node : nodes.entries()) {
    if (node.returning || node.rank < 0 || node.role() == Role::kReader || HasSlotFor(node))
      continue;
    for (const proto::NodeSlot& slot :
         node.role() == Role::kWorker ? newest().workers() : newest().servers()) {
      if (slot.rank() == node.rank && has_come(slot))
        return node.Name() + " is new, and has the rank of one of them";
    }
  }
  return std::nullopt;
}

void Recovery::NoteFailure(Failure failure) {
  if (!failure_) failure_ = std::move(failure);
}

absl::Status Recovery::CheckLineage() const {
  for (const auto* slots : {&newest().servers(), &newest().workers()}) {
    for (const proto::NodeSlot& slot : *slots) {
      const auto found = by_incarnation_.find(slot.node().incarnation());
      if (IsLive(slot) && found != by_incarnation_.end()) {
        KV_RETURN_IF_ERROR(newest_->CheckFollows(*found->second));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Recovery::CheckBarriersAreKnown(NodeTable& nodes) const {
  const auto policy = static_cast<WorkerPolicy>(newest().on_worker_death());
  bool needed = false;
  for (const proto::NodeSlot& slot : newest().workers()) {
    const std::uint64_t incarnation = slot.node().incarnation();
    const NodeTable::Entry* node = nodes.Find(incarnation);
    if (IsLive(slot) && node != nullptr && node->returning) return absl::OkStatus();
    const bool never_started = node != nullptr && slot.since() == 1;
    needed |= IsLive(slot) ? !never_started && !SaidGoodbye(nodes, incarnation)
                           : slot.state() == proto::NodeSlot::DEAD && policy == WorkerPolicy::kWait;
  }
  if (!needed || policy == WorkerPolicy::kFail) return absl::OkStatus();
  return absl::UnavailableError(
      "the scheduler and every worker have died together, so nobody knows which collective calls "
      "have finished. Restart the job from a checkpoint.");
}

bool SaidGoodbye(const NodeTable& nodes, std::uint64_t incarnation) {
  return std::ranges::any_of(nodes.Of(Role::kServer), [&](const auto& server) {
    return std::ranges::count(server.second->map_ack.departed(), incarnation) > 0;
  });
}

std::optional<std::uint64_t> StepsAtGoodbye(const NodeTable& nodes, std::uint64_t incarnation) {
  for (const auto& [key, server] : nodes.Of(Role::kServer)) {
    for (const proto::Heartbeat::FinalSteps& worker : server->map_ack.final_steps()) {
      if (worker.incarnation() == incarnation) return worker.steps();
    }
  }
  return std::nullopt;
}

absl::Status OfAnotherJob() {
  return absl::FailedPreconditionError(
      "it belongs to another job, whose scheduler had this address earlier. End that job's "
      "processes.");
}

}  // namespace kvstore
