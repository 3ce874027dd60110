#include "scheduler/meetings.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace kvstore {
namespace {

constexpr auto kWorkers = static_cast<std::uint32_t>(Role::kWorker);

bool InGroup(std::uint32_t roles, Role role) {
  return (roles & static_cast<std::uint32_t>(role)) != 0;
}

Letter::Shared Share(const proto::Meeting& meeting) {
  proto::Control message;
  *message.mutable_meeting() = meeting;
  return Letter::Share(message);
}

}  // namespace

absl::Status Meetings::Arrive(NodeId node, Peer from, const proto::Control& request, Instant now) {
  const proto::Barrier& barrier = request.barrier();
  if (!InGroup(barrier.group(), node.role))
    return absl::InvalidArgumentError("it is for another group");
  Group& group = groups_[barrier.group()];
  const Arrival arrival{from, request.request_id(), barrier};
  if (barrier.epoch() == group.epoch()) {
    // What a broken connection still held can come after the same request on its successor.
    const auto [latest, is_new] = group.arrivals.try_emplace(node, arrival);
    if (arrival.request > latest->second.request) latest->second = arrival;
    if (is_new) group.patience.NoteProgress(now);
    if (node.role == Role::kWorker) step_counts_.NoteSteps(node.rank, barrier.steps());
  } else if (barrier.epoch() + 1 == group.epoch()) {
    Answer(arrival, Share(*group.last));
  } else if (barrier.epoch() > group.epoch()) {
    return absl::InternalError(Describe(node) +
                               " has been at a meeting that the scheduler has not");
  }
  return absl::OkStatus();
}

void Meetings::Withdraw(NodeId node) {
  for (auto& [roles, group] : groups_) group.arrivals.erase(node);
}

bool Meetings::IsMissing(const Group& group, Role role, const proto::Seat& seat) const {
  const bool awaits_dead = role == Role::kWorker && !group.closing() &&
                           static_cast<WorkerPolicy>(map_.on_worker_death()) == WorkerPolicy::kWait;
  const bool expected = IsLive(seat) || (awaits_dead && seat.state() == proto::Seat::DEAD);
  return expected && !group.arrivals.contains({role, seat.rank()});
}

bool Meetings::AnyIsMissing(std::uint32_t roles, Group& group) const {
  const auto any = [&](Role role, Straggler& straggler, const auto& seats) {
    return InGroup(roles, role) && straggler.IsAmong(seats, [&](const proto::Seat& seat) {
      return IsMissing(group, role, seat);
    });
  };
  return any(Role::kWorker, group.worker, map_.workers()) ||
         any(Role::kServer, group.server, map_.servers());
}

std::vector<NodeId> Meetings::Missing(std::uint32_t roles, const Group& group) const {
  std::vector<NodeId> missing;
  for (const Role role : {Role::kServer, Role::kWorker}) {
    if (!InGroup(roles, role)) continue;
    for (const proto::Seat& seat : role == Role::kWorker ? map_.workers() : map_.servers()) {
      if (IsMissing(group, role, seat)) missing.push_back({role, seat.rank()});
    }
  }
  std::ranges::sort(missing);
  return missing;
}

std::optional<Failure> Meetings::Release() {
  for (auto& [roles, group] : groups_) {
    if (roles == kWorkers && group.last) {
      if (auto alone = step_counts_.CheckNobodyTrainsOnAlone(*group.last)) return alone;
    }
    // A call must be closed even if all who opened it have died.
    if ((group.arrivals.empty() && !group.closing()) || AnyIsMissing(roles, group)) continue;
    proto::Meeting concluded = Conclude(roles, group);
    if (roles == kWorkers) {
      if (auto lone_call = CountSteps(group, concluded)) return lone_call;
    }
    group.last = std::move(concluded);
    const Letter::Shared meeting = Share(*group.last);
    for (const auto& [node, arrival] : group.arrivals) Answer(arrival, meeting);
    group.arrivals.clear();
  }
  return std::nullopt;
}

std::optional<Failure> Meetings::CountSteps(const Group& group, proto::Meeting& meeting) const {
  StepCounts::Calls calls;
  for (const auto& [node, arrival] : group.arrivals) calls[node.rank] = &arrival.barrier;
  return step_counts_.Conclude(group.last.value_or(proto::Meeting()), calls, meeting);
}

proto::Meeting Meetings::Conclude(std::uint32_t roles, const Group& group) const {
  proto::Meeting meeting;
  meeting.set_group(roles);
  meeting.set_epoch(group.epoch());
  meeting.set_map_number(map_.version().number());
  if (group.last) {
    meeting.set_completed_calls(group.last->completed_calls());
    meeting.set_last_periodic_step(group.last->last_periodic_step());
  }
  for (const proto::Seat& seat : map_.workers()) {
    if (!IsLive(seat)) meeting.add_absent_workers(seat.rank());
  }
  if (group.closing()) {
    ConcludeWork(group, meeting);
    return meeting;
  }

  std::map<proto::Barrier::Kind, NodeId> first_caller;
  std::set<std::string> tags;
  for (const auto& [node, arrival] : group.arrivals) {
    first_caller.try_emplace(arrival.barrier.kind(), node);
    meeting.set_periodic_step(std::max(meeting.periodic_step(), arrival.barrier.step()));
    if (!tags.insert(arrival.barrier.tag()).second) continue;
    proto::Meeting::Call& call = *meeting.add_calls();
    call.set_tag(arrival.barrier.tag());
    *call.mutable_first_caller() = ToProto(node);
  }
  // Such a save could replace the checkpoint that the others are about to load.
  if (first_caller.contains(proto::Barrier::PERIODIC) && !tags.contains(kLoadTag)) {
    meeting.set_result(proto::Meeting::WORK);
    meeting.set_leader(first_caller.at(proto::Barrier::PERIODIC).rank);
  } else if (first_caller.contains(proto::Barrier::JOIN)) {
    meeting.set_result(proto::Meeting::JOINED);
  } else if (tags.size() > 1) {
    meeting.set_result(proto::Meeting::CALLS_DIFFER);
  } else if (first_caller.contains(proto::Barrier::OPEN)) {
    meeting.set_result(proto::Meeting::WORK);
    meeting.set_leader(first_caller.at(proto::Barrier::OPEN).rank);
  } else {
    meeting.set_result(proto::Meeting::DONE);
    meeting.set_completed_calls(meeting.completed_calls() + 1);
  }
  return meeting;
}

void Meetings::ConcludeWork(const Group& group, proto::Meeting& meeting) const {
  const proto::Meeting& opening = *group.last;
  const auto died_since = [&](const proto::Seat& seat) {
    return seat.since() > opening.map_number();
  };
  if (std::ranges::any_of(map_.workers(), died_since)) {
    meeting.set_result(proto::Meeting::INTERRUPTED);
    return;
  }
  meeting.set_result(proto::Meeting::DONE);
  for (const auto& [node, arrival] : group.arrivals) {
    if (node.rank == opening.leader()) *meeting.mutable_outcome() = arrival.barrier.outcome();
  }
  if (meeting.outcome().has_loaded()) meeting.set_last_periodic_step(0);
  if (opening.periodic_step() > 0) {
    meeting.set_last_periodic_step(opening.periodic_step());
  } else {
    meeting.set_completed_calls(meeting.completed_calls() + 1);
  }
}

void Meetings::Answer(const Arrival& arrival, const Letter::Shared& meeting) {
  effects_.messages.push_back({arrival.peer, ReplyTo(arrival.request), meeting});
}

void Meetings::NoteProgress(NodeId node, Instant now) {
  for (auto& [roles, group] : groups_) {
    if (InGroup(roles, node.role) && !group.arrivals.contains(node))
      group.patience.NoteProgress(now);
  }
}

void Meetings::Survey(Lookout& lookout, Instant now) const {
  for (const auto& each : groups_) {
    const Group& group = each.second;
    if (group.arrivals.empty()) continue;
    lookout.Offer(group.patience.waited(now), [&] {
      Stall stall{.what = group.arrivals.begin()->second.barrier.tag()};
      for (const NodeId node : Missing(each.first, group)) {
        if (node.role == Role::kWorker) stall.missing.push_back(node.rank);
      }
      return stall;
    });
  }
}

std::optional<Failure> Meetings::CheckStalls(Duration timeout, Instant now) {
  for (auto& [roles, group] : groups_) {
    if (group.arrivals.empty()) continue;
    const Patience::Verdict verdict =
        group.patience.Check(now, timeout, Patience::kQuietInTraining);
    if (verdict == Patience::Verdict::kKeepWaiting) continue;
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
        arrival.barrier.tag(), Describe(caller), FormatSeconds(group.patience.waited(now)),
        absl::StrJoin(names, " and "));
    if (verdict == Patience::Verdict::kGiveUp) {
      const auto& [role, ranks] = *absent.begin();
      return Failure{absl::DeadlineExceededError(message), NodeId{role, ranks.front()}};
    }
    effects_.warnings.push_back(message);
  }
  return std::nullopt;
}

void Meetings::Recall(const proto::Meeting& meeting) {
  Group& group = groups_[meeting.group()];
  if (meeting.epoch() >= group.epoch()) group.last = meeting;
}

void Meetings::AddLastTo(proto::Welcome& welcome) const {
  for (const auto& [roles, group] : groups_) {
    if (group.last) *welcome.add_meetings() = *group.last;
  }
}

bool Meetings::CallIsOpen() const {
  return std::ranges::any_of(groups_, [](const auto& each) { return each.second.closing(); });
}

}  // namespace kvstore
