#include "scheduler/job_end.h"

#include "absl/strings/str_format.h"

namespace kvstore {
namespace {

// Closing a socket drops what it has not sent, so the scheduler lets the nodes disconnect first.
constexpr Duration kTimeToDisconnect = std::chrono::seconds(2);

}  // namespace

proto::Control JobEnd::MessageOf(const Failure& outcome) {
  proto::Control message;
  if (outcome.status.ok()) {
    message.mutable_job_done();
  } else {
    *message.mutable_failure() = ToProto(outcome);
  }
  return message;
}

void JobEnd::End(Failure outcome, Instant now) {
  if (outcome_) return;
  const proto::Control message = MessageOf(outcome);
  job_.Broadcast(message);
  // A node dropped for its silence would otherwise wake to find nobody, and report trouble.
  for (const Peer peer : job_.nodes.lapsed()) job_.Send(peer, message);
  outcome_ = std::move(outcome);
  exit_by_ = now + kTimeToDisconnect;
}

bool JobEnd::HasWorkers() {
  const bool waits = job_.worker_policy() == WorkerPolicy::kWait;
  return workers_.Any(job_.map.workers(), [&](const proto::NodeSlot& slot) {
    return slot.state() == proto::NodeSlot::PRESENT ||
           (waits && slot.state() == proto::NodeSlot::DEAD);
  });
}

void JobEnd::EndIfNoWorkerRemains(Instant now) {
  if (HasWorkers()) return;
  const auto& workers = job_.map.workers();
  if (std::ranges::count(workers, proto::NodeSlot::LEFT, &proto::NodeSlot::state) > 0)
    return End({}, now);
  const proto::NodeSlot& last = *std::ranges::max_element(workers, {}, &proto::NodeSlot::since);
  End({absl::UnavailableError(absl::StrFormat(
           "every worker has died, and %s was the last. Look at their logs, and restart the job.",
           Describe(Role::kWorker, last))),
       NodeId{Role::kWorker, last.rank()}},
      now);
}

bool JobEnd::MayExit(Instant now) const {
  if (!outcome_) return false;
  // After a failed start, nodes that are still on their way should learn of it too.
  return now >= exit_by_ ||
         (job_.running() && !expects_late_caller_ && job_.nodes.AllHaveDisconnected());
}

}  // namespace kvstore
