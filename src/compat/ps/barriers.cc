#include "compat/ps/barriers.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "compat/ps/directory.h"

namespace kvstore::pslite {

absl::Status Barriers::Arrive(int id, Peer from, const proto::Control& request, Instant now) {
  const proto::BarrierRequest& call = request.barrier_request();
  const std::pair key(call.group(), call.epoch());
  auto found = open_.find(key);
  if (found == open_.end()) {
    if (call.epoch() < next_epoch_[call.group()]) {
      // Its answer was lost with a connection.
      effects_.messages.push_back({from, ReplyTo(request.request_id())});
      return absl::OkStatus();
    }
    const auto members = MembersOf(static_cast<int>(call.group()), config_);
    if (!members || std::ranges::count(*members, id) == 0)
      return absl::InvalidArgumentError("it is for another group");
    found = open_.emplace(key, Open{.missing = {members->begin(), members->end()}}).first;
  }
  Open& barrier_request = found->second;
  if (barrier_request.missing.erase(id) > 0) barrier_request.timer.NoteProgress(now);
  // What a broken connection still held can come after the same request on its successor.
  if (Arrival& latest = barrier_request.arrivals[id]; request.request_id() > latest.request)
    latest = {from, request.request_id(), call.tag()};
  if (!barrier_request.missing.empty()) return absl::OkStatus();

  for (const auto& [node, arrival] : barrier_request.arrivals)
    effects_.messages.push_back({arrival.peer, ReplyTo(arrival.request)});
  next_epoch_[call.group()] = std::max(next_epoch_[call.group()], call.epoch() + 1);
  open_.erase(found);
  return absl::OkStatus();
}

void Barriers::NoteProgress(int id, Instant now) {
  for (auto& [key, barrier_request] : open_) {
    if (barrier_request.missing.contains(id)) barrier_request.timer.NoteProgress(now);
  }
}

std::optional<Failure> Barriers::Check(Instant now) {
  for (auto& [key, barrier_request] : open_) {
    std::vector<int> gone;
    std::ranges::set_intersection(barrier_request.missing, departed_, std::back_inserter(gone));
    if (!gone.empty()) {
      return Failure{
          absl::FailedPreconditionError(absl::StrFormat(
              "%s can never end: %s called Finalize without taking part. Make every node "
              "of a group call the same barriers, and Finalize with the same do_barrier.",
              DescribeCall(barrier_request), NameOfNodes(gone))),
          Culprit(gone.front())};
    }
    // Servers and the scheduler spend the whole job in Finalize.
    const bool only_serving = std::ranges::all_of(barrier_request.arrivals, [](const auto& each) {
      return each.second.tag == kFinalizeTag && NodeOf(each.first).role != Role::kWorker;
    });
    if (only_serving) continue;
    const ProgressTimer::Action verdict =
        barrier_request.timer.Check(now, config_.timeout, ProgressTimer::kQuietInTraining);
    if (verdict == ProgressTimer::Action::kWarn)
      effects_.warnings.push_back(DescribeStall(barrier_request, now));
    if (verdict == ProgressTimer::Action::kGiveUp) {
      return Failure{absl::DeadlineExceededError(DescribeStall(barrier_request, now)),
                     Culprit(*barrier_request.missing.begin())};
    }
  }
  return std::nullopt;
}

std::string Barriers::DescribeStall(const Open& barrier_request, Instant now) const {
  std::string elsewhere;
  for (const auto& [key, other] : open_) {
    const auto there = std::ranges::find_if(other.arrivals, [&](const auto& each) {
      return barrier_request.missing.contains(each.first);
    });
    if (there == other.arrivals.end()) continue;
    absl::StrAppendFormat(&elsewhere, "; %s waits in %s", NameOfNode(there->first),
                          there->second.tag);
  }
  return absl::StrFormat(
      "%s has waited %s for %s, alive but sending nothing%s. Make every node of the group reach "
      "this call, or raise KVSTORE_TIMEOUT.",
      DescribeCall(barrier_request), FormatSeconds(barrier_request.timer.waited(now)),
      NameOfNodes({barrier_request.missing.begin(), barrier_request.missing.end()}), elsewhere);
}

std::string Barriers::DescribeCall(const Open& barrier_request) {
  const std::string& tag = barrier_request.arrivals.rbegin()->second.tag;
  std::vector<int> callers;
  for (const auto& [id, arrival] : barrier_request.arrivals) {
    if (arrival.tag == tag) callers.push_back(id);
  }
  return absl::StrFormat("%s of %s", tag, NameOfNodes(callers));
}

}  // namespace kvstore::pslite
