#include "scheduler/barriers.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace kvstore {
namespace {

constexpr auto kWorkers = static_cast<std::uint32_t>(Role::kWorker);

// A Load that a worker's death has interrupted must be made again, and succeed.
std::optional<Failure> CountLoadAttempts(const proto::Barrier& last, proto::Barrier& barrier) {
  using Result = proto::Barrier;
  const int attempts = last.load_attempts();
  const bool opens_load = barrier.result() == Result::WORK && barrier.periodic_step() == 0 &&
                          barrier.calls(0).tag() == kLoadTag;
  if (opens_load || barrier.result() == Result::INTERRUPTED || barrier.result() == Result::JOINED) {
    barrier.set_load_attempts(attempts + (opens_load ? 1 : 0));
    return std::nullopt;
  }
  const bool closes_load = last.result() == Result::WORK;
  if (attempts == 0 || (closes_load && (attempts == 1 || !barrier.outcome().has_error())))
    return std::nullopt;
  return Failure{absl::FailedPreconditionError(
      "a worker died during a Load, which may have changed only part of the store, and " +
      (closes_load ? "the next attempt failed: " + barrier.outcome().error().message()
                   : "the workers did not all call it again. Have a replacement repeat the call "
                     "that Resume says is unfinished."))};
}

}  // namespace

absl::Status Barriers::Arrive(NodeId node, Peer from, const proto::Control& request, Instant now) {
  KV_RETURN_IF_ERROR(Record(node, from, request, now));
  const proto::BarrierRequest& call = request.barrier_request();
  if (node.role == Role::kWorker && call.epoch() == groups_.at(call.group()).epoch())
    step_counts_.NoteSteps(node.rank, call.steps());
  return absl::OkStatus();
}

bool Barriers::IsMissing(const Group& group, Role role, const proto::NodeSlot& slot) const {
  const bool awaits_dead = role == Role::kWorker && !group.closing() &&
                           static_cast<WorkerPolicy>(map_.on_worker_death()) == WorkerPolicy::kWait;
  const bool expected = IsLive(slot) || (awaits_dead && slot.state() == proto::NodeSlot::DEAD);
  return expected && !group.arrivals.contains({role, slot.rank()});
}

bool Barriers::AnyIsMissing(std::uint32_t roles, Group& group) const {
  const auto any = [&](Role role, SlotScanner& scanner, const auto& slots) {
    return InGroup(roles, role) && scanner.Any(slots, [&](const proto::NodeSlot& slot) {
      return IsMissing(group, role, slot);
    });
  };
  return any(Role::kWorker, group.workers, map_.workers()) ||
         any(Role::kServer, group.servers, map_.servers());
}

std::vector<NodeId> Barriers::Missing(std::uint32_t roles, const Group& group) const {
  std::vector<NodeId> missing;
  for (const Role role : {Role::kServer, Role::kWorker}) {
    if (!InGroup(roles, role)) continue;
    for (const proto::NodeSlot& slot : role == Role::kWorker ? map_.workers() : map_.servers()) {
      if (IsMissing(group, role, slot)) missing.push_back({role, slot.rank()});
    }
  }
  std::ranges::sort(missing);
  return missing;
}

std::optional<Failure> Barriers::Release() {
  for (auto& [roles, group] : groups_) {
    if (roles == kWorkers && group.last) {
      if (auto alone = step_counts_.CheckNobodyTrainsOnAlone(*group.last)) return alone;
    }
    // A call must be closed even if all who opened it have died.
    if ((group.arrivals.empty() && !group.closing()) || AnyIsMissing(roles, group)) continue;
    proto::Barrier concluded = Conclude(roles, group);
    if (roles == kWorkers) {
      if (auto lone_call = CountSteps(group, concluded)) return lone_call;
      if (auto torn = CountLoadAttempts(group.last.value_or(proto::Barrier()), concluded))
        return torn;
    }
    Pass(group, std::move(concluded));
  }
  return std::nullopt;
}

std::optional<Failure> Barriers::CountSteps(const Group& group, proto::Barrier& barrier) {
  StepCounts::Calls calls;
  for (const auto& [node, arrival] : group.arrivals) calls[node.rank] = &arrival.call;
  return step_counts_.Conclude(group.last.value_or(proto::Barrier()), calls, barrier);
}

proto::Barrier Barriers::Conclude(std::uint32_t roles, const Group& group) const {
  proto::Barrier barrier;
  barrier.set_group(roles);
  barrier.set_epoch(group.epoch());
  barrier.set_map_number(map_.version().number());
  if (group.last) {
    barrier.set_completed_calls(group.last->completed_calls());
    barrier.set_last_periodic_step(group.last->last_periodic_step());
  }
  for (const proto::NodeSlot& slot : map_.workers()) {
    if (!IsLive(slot)) barrier.add_absent_workers(slot.rank());
  }
  if (group.closing()) {
    ConcludeWork(group, barrier);
    return barrier;
  }

  std::map<proto::BarrierRequest::Kind, NodeId> first_caller;
  std::set<std::string> tags;
  for (const auto& [node, arrival] : group.arrivals) {
    first_caller.try_emplace(arrival.call.kind(), node);
    barrier.set_periodic_step(std::max(barrier.periodic_step(), arrival.call.step()));
    if (!tags.insert(arrival.call.tag()).second) continue;
    proto::Barrier::Call& call = *barrier.add_calls();
    call.set_tag(arrival.call.tag());
    *call.mutable_first_caller() = ToProto(node);
  }
  // A periodic save yields to a Load, since it could replace the checkpoint that is to be loaded.
  if (first_caller.contains(proto::BarrierRequest::PERIODIC) && !tags.contains(kLoadTag)) {
    barrier.set_result(proto::Barrier::WORK);
    barrier.set_leader(first_caller.at(proto::BarrierRequest::PERIODIC).rank);
  } else if (first_caller.contains(proto::BarrierRequest::JOIN)) {
    barrier.set_result(proto::Barrier::JOINED);
  } else if (tags.size() > 1) {
    barrier.set_result(proto::Barrier::CALLS_DIFFER);
  } else if (first_caller.contains(proto::BarrierRequest::OPEN)) {
    barrier.set_result(proto::Barrier::WORK);
    barrier.set_leader(first_caller.at(proto::BarrierRequest::OPEN).rank);
  } else {
    barrier.set_result(proto::Barrier::DONE);
    barrier.set_completed_calls(barrier.completed_calls() + 1);
  }
  return barrier;
}

void Barriers::ConcludeWork(const Group& group, proto::Barrier& barrier) const {
  const proto::Barrier& opening = *group.last;
  const auto died_since = [&](const proto::NodeSlot& slot) {
    return slot.since() > opening.map_number();
  };
  if (std::ranges::any_of(map_.workers(), died_since)) {
    barrier.set_result(proto::Barrier::INTERRUPTED);
    return;
  }
  barrier.set_result(proto::Barrier::DONE);
  for (const auto& [node, arrival] : group.arrivals) {
    if (node.rank == opening.leader()) *barrier.mutable_outcome() = arrival.call.outcome();
  }
  if (barrier.outcome().has_loaded()) barrier.set_last_periodic_step(0);
  if (opening.periodic_step() > 0) {
    barrier.set_last_periodic_step(opening.periodic_step());
  } else {
    barrier.set_completed_calls(barrier.completed_calls() + 1);
  }
}

void Barriers::Survey(StallSampler& stalls, Instant now) const {
  for (const auto& each : groups_) {
    const Group& group = each.second;
    if (group.arrivals.empty()) continue;
    stalls.Offer(group.timer.waited(now), [&] {
      Stall stall{.what = group.arrivals.begin()->second.call.tag()};
      for (const NodeId node : Missing(each.first, group)) {
        if (node.role == Role::kWorker) stall.missing.push_back(node.rank);
      }
      return stall;
    });
  }
}

std::optional<Failure> Barriers::CheckStalls(Duration timeout, Instant now) {
  for (auto& [roles, group] : groups_) {
    if (group.arrivals.empty()) continue;
    const auto action = group.timer.Check(now, timeout, ProgressTimer::kQuietInTraining);
    if (action == ProgressTimer::Action::kKeepWaiting) continue;
    const std::vector<NodeId> missing = Missing(roles, group);
    std::map<Role, std::vector<int>> absent;
    for (const NodeId node : missing) {
      // The wait for a dead worker's replacement has a deadline of its own.
      if (node.role != Role::kWorker || IsLive(map_.workers(node.rank)))
        absent[node.role].push_back(node.rank);
    }
    if (absent.empty()) continue;
    std::vector<std::string> names;
    names.reserve(absent.size());
    for (const auto& [role, ranks] : absent) names.push_back(DescribeRanks(role, ranks));
    const auto& [caller, arrival] = *group.arrivals.begin();
    const std::string message = absl::StrFormat(
        "%s of %s has waited %s for %s, alive but moving no data. Make every worker reach this "
        "call, or raise KVSTORE_TIMEOUT.",
        arrival.call.tag(), Describe(caller), FormatSeconds(group.timer.waited(now)),
        absl::StrJoin(names, " and "));
    if (action == ProgressTimer::Action::kGiveUp) {
      const auto& [role, ranks] = *absent.begin();
      return Failure{absl::DeadlineExceededError(message), NodeId{role, ranks.front()}};
    }
    effects_.warnings.push_back(message);
  }
  return std::nullopt;
}

bool Barriers::LoadIsUnfinished() const {
  const auto workers = groups_.find(kWorkers);
  return workers != groups_.end() && workers->second.last &&
         workers->second.last->load_attempts() > 0;
}

bool Barriers::CallIsOpen() const {
  return std::ranges::any_of(groups_, [](const auto& each) { return each.second.closing(); });
}

}  // namespace kvstore
