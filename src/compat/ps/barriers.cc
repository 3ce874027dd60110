#include "compat/ps/barriers.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "compat/ps/directory.h"

namespace kvstore::pslite {
namespace {

// So a ps-lite group is also a BarrierTable's mask of roles.
static_assert(ps::kScheduler == static_cast<int>(Role::kScheduler) &&
              ps::kServerGroup == static_cast<int>(Role::kServer) &&
              ps::kWorkerGroup == static_cast<int>(Role::kWorker));

int SizeOfGroup(std::uint32_t roles, const Config& config) {
  return ((roles & ps::kScheduler) != 0 ? 1 : 0) +
         ((roles & ps::kServerGroup) != 0 ? config.num_servers : 0) +
         ((roles & ps::kWorkerGroup) != 0 ? config.num_workers : 0);
}

}  // namespace

absl::Status PsBarriers::Arrive(NodeId node, Peer from, const proto::Control& request,
                                Instant now) {
  KV_RETURN_IF_ERROR(Record(node, from, request, now));
  const std::uint32_t roles = request.barrier_request().group();
  Group& group = groups_.at(roles);
  if (std::ssize(group.arrivals) < SizeOfGroup(roles, config_)) return absl::OkStatus();
  proto::Barrier result;
  result.set_group(roles);
  result.set_epoch(group.epoch());
  Pass(group, std::move(result));
  return absl::OkStatus();
}

bool PsBarriers::AllHaveDeparted() const {
  return std::ssize(departed_) == SizeOfGroup(kEveryone, config_);
}

std::optional<Failure> PsBarriers::CheckStalls(Instant now) {
  for (auto& [roles, group] : groups_) {
    if (group.arrivals.empty()) continue;
    const std::vector<int> members = *MembersOf(static_cast<int>(roles & kEveryone), config_);
    std::set<int> missing(members.begin(), members.end());
    for (const auto& [node, arrival] : group.arrivals) missing.erase(IdOf(node));
    std::vector<int> gone;
    std::ranges::set_intersection(missing, departed_, std::back_inserter(gone));
    if (!gone.empty()) {
      return Failure{
          absl::FailedPreconditionError(absl::StrFormat(
              "%s can never end: %s called Finalize without taking part. Make every node "
              "of a group call the same barriers, and Finalize with the same do_barrier.",
              DescribeCall(group), NameOfNodes(gone))),
          Culprit(gone.front())};
    }
    // Servers and the scheduler spend the whole job in Finalize, so that wait has no deadline.
    const bool only_serving = std::ranges::all_of(group.arrivals, [](const auto& each) {
      return each.second.call.tag() == kFinalizeTag && each.first.role != Role::kWorker;
    });
    if (only_serving) continue;
    const auto action = group.timer.Check(now, config_.timeout, ProgressTimer::kQuietInTraining);
    if (action == ProgressTimer::Action::kKeepWaiting) continue;
    const std::string message = DescribeStall(group, missing, now);
    if (action == ProgressTimer::Action::kGiveUp)
      return Failure{absl::DeadlineExceededError(message), Culprit(*missing.begin())};
    effects_.warnings.push_back(message);
  }
  return std::nullopt;
}

std::string PsBarriers::DescribeStall(const Group& group, const std::set<int>& missing,
                                      Instant now) const {
  std::string elsewhere;
  for (const auto& [roles, other] : groups_) {
    const auto there = std::ranges::find_if(
        other.arrivals, [&](const auto& each) { return missing.contains(IdOf(each.first)); });
    if (there == other.arrivals.end()) continue;
    absl::StrAppendFormat(&elsewhere, "; %s waits in %s", NameOfNode(IdOf(there->first)),
                          there->second.call.tag());
  }
  return absl::StrFormat(
      "%s has waited %s for %s, alive but sending nothing%s. Make every node of the group reach "
      "this call, or raise KVSTORE_TIMEOUT.",
      DescribeCall(group), FormatSeconds(group.timer.waited(now)),
      NameOfNodes({missing.begin(), missing.end()}), elsewhere);
}

std::string PsBarriers::DescribeCall(const Group& group) {
  const std::string& tag = group.arrivals.rbegin()->second.call.tag();
  std::vector<int> callers;
  for (const auto& [node, arrival] : group.arrivals) {
    if (arrival.call.tag() == tag) callers.push_back(IdOf(node));
  }
  return absl::StrFormat("%s of %s", tag, NameOfNodes(callers));
}

}  // namespace kvstore::pslite
