#include "worker/collectives.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace kvstore {
namespace {

absl::Status CallsDiffer(const proto::Meeting& meeting) {
  const auto describe = [](std::string* out, const proto::Meeting::Call& call) {
    absl::StrAppend(out, Describe(FromProto(call.first_caller())), " called ", call.tag());
  };
  return absl::FailedPreconditionError(
      absl::StrJoin(meeting.calls(), ", but ", describe) +
      ". Make the same collective calls, in the same order, on every worker.");
}

}  // namespace

Collectives::Collectives(Member& member, Engine& engine, const Member::Admission& admission)
    : member_(member), engine_(engine) {
  if (admission.meeting) Remember(*admission.meeting);
}

absl::StatusOr<proto::Meeting> Collectives::Make(const Call& call) {
  absl::StatusOr<proto::Meeting> meeting = MeetUntilDone(call);
  if (meeting.ok() && meeting->outcome().has_error())
    meeting = FromProto(meeting->outcome().error()).status;
  if (meeting.ok() && call.on_done) call.on_done(meeting->outcome());
  engine_.Resume();
  return meeting;
}

absl::Status Collectives::Leave() {
  const absl::Status drained = engine_.SitOut(/*for_good=*/true);
  proto::Control goodbye;
  goodbye.mutable_goodbye()->set_steps(member_.steps());
  const absl::StatusOr<Questions::Replies> told =
      drained.ok() ? engine_.AskInEveryLane(goodbye) : drained;
  engine_.Stop();
  if (told.ok()) return member_.Leave(told->asked_under).value_or(Failure{}).status;
  // A restarted scheduler can hear of the goodbye from one server before the others have answered.
  const Completion& ended = *member_.ended();
  return drained.ok() && ended.done() ? ended.status() : told.status();
}

absl::StatusOr<proto::Meeting> Collectives::MeetUntilDone(const Call& call) {
  while (true) {
    proto::Barrier barrier;
    barrier.set_kind(call.kind);
    barrier.set_tag(call.tag);
    barrier.set_step(call.step);
    absl::StatusOr<proto::Meeting> meeting = Meet(barrier);
    KV_RETURN_IF_ERROR(meeting.status());
    const proto::Meeting::Result result = meeting->result();
    if (result == proto::Meeting::CALLS_DIFFER) return CallsDiffer(*meeting);
    if (result == proto::Meeting::JOINED && call.kind != proto::Barrier::JOIN) continue;
    if (result != proto::Meeting::WORK) return meeting;

    // Otherwise this worker only stands by for others' periodic save.
    const bool ours = meeting->periodic_step() == 0 || call.kind == proto::Barrier::PERIODIC;
    barrier.set_kind(proto::Barrier::CLOSE);
    if (const absl::Status worked =
            ours ? call.work(*meeting, *barrier.mutable_outcome()) : absl::OkStatus();
        !worked.ok()) {
      *barrier.mutable_outcome()->mutable_error() = ToProto(Failure{worked});
    }
    meeting = Meet(std::move(barrier));
    if (!meeting.ok() || (ours && meeting->result() == proto::Meeting::DONE)) return meeting;
  }
}

absl::StatusOr<proto::Meeting> Collectives::Meet(proto::Barrier barrier) {
  KV_RETURN_IF_ERROR(engine_.SitOut(/*for_good=*/false));
  barrier.set_group(static_cast<std::uint32_t>(Role::kWorker));
  barrier.set_epoch(epoch_);
  barrier.set_steps(member_.steps());
  proto::Control request;
  *request.mutable_barrier() = std::move(barrier);
  absl::StatusOr<proto::Control> reply = member_.Ask(std::move(request));
  if (!reply.ok()) return engine_.AwaitStop();
  engine_.NextEpoch();
  Remember(reply->meeting());
  return std::move(*reply->mutable_meeting());
}

void Collectives::Remember(const proto::Meeting& meeting) {
  epoch_ = meeting.epoch() + 1;
  completed_calls_ = meeting.completed_calls();
  // Settings made from here on are newer than any that a worker made before the meeting.
  engine_.NoteStamp(std::uint64_t{epoch_} << 32);
}

}  // namespace kvstore
