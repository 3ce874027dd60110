#include "node/member.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"
#include "node/pending_reply.h"
#include "van/catalog.h"

namespace kvstore {
namespace {

using std::chrono::milliseconds;

constexpr Duration kFirstRetry = milliseconds(10);
constexpr Duration kSlowestRetry = milliseconds(250);
constexpr Duration kLostPeerPause = milliseconds(500);
constexpr Duration kVerdictWait = milliseconds(2000);
constexpr int kHeartbeatsPerTimeout = 8;

}  // namespace

Member::Member(Config config) : config_(std::move(config)) { loop_.AddVan(MakeZmqVan()); }

Member::~Member() {
  if (!thread_.joinable()) return;
  // A report ends the loop by itself, once it has been heard.
  if (!reported_) loop_.mailbox()->Post([this] { End(absl::CancelledError("closed")); });
  thread_.join();
}

absl::StatusOr<proto::Job> Member::Join(proto::Hello hello) {
  hello.set_role(static_cast<std::uint32_t>(config_.role));
  hello.set_rank(config_.rank.value_or(-1));
  hello.mutable_node()->set_host(HostName());
  hello.mutable_node()->set_pid(getpid());
  hello.set_num_workers(config_.num_workers);
  hello.set_num_servers(config_.num_servers);
  hello.set_van(config_.van);
  hello.set_heartbeat_timeout_ms(
      std::chrono::duration_cast<milliseconds>(config_.heartbeat_timeout).count());
  *hello_.mutable_hello() = std::move(hello);
  connecting_.NoteProgress(loop_.Now());

  thread_ = std::thread([this] {
    outcome_.Update(loop_.Run(*this));
    if (!joined_.done()) joined_.Finish(outcome_);
    ended_->Finish(outcome_);
  });
  KV_RETURN_IF_ERROR(joined_.Wait());
  return job_;
}

absl::StatusOr<proto::Meeting> Member::Barrier(std::uint32_t group, const std::string& tag) {
  proto::Control request;
  request.mutable_barrier()->set_group(group);
  request.mutable_barrier()->set_tag(tag);
  const absl::StatusOr<proto::Control> reply = Ask(std::move(request));
  KV_RETURN_IF_ERROR(reply.status());
  return reply->meeting();
}

absl::StatusOr<proto::Control> Member::Ask(proto::Control request) {
  PendingReply pending;
  loop_.mailbox()->Post([this, request = std::move(request), callback = pending.MakeCallback()] {
    if (scheduler_) loop_.Request(*scheduler_, request, callback);
  });
  absl::StatusOr<proto::Control> reply = pending.Take();
  if (!absl::IsCancelled(reply.status())) return reply;
  KV_RETURN_IF_ERROR(ended_->Wait());
  return absl::FailedPreconditionError("the job is over.");
}

absl::Status Member::Leave() {
  loop_.mailbox()->Post([this] {
    proto::Control request;
    request.mutable_goodbye();
    if (!scheduler_) return;
    loop_.Request(*scheduler_, request, [this](const auto& reply) { End(reply.status()); });
  });
  return ended_->Wait();
}

void Member::Report(Failure failure) {
  reported_ = true;
  loop_.mailbox()->Post([this, failure = std::move(failure)] { SendReport(failure); });
}

void Member::ReportLostPeer(Failure failure) {
  reported_ = true;
  loop_.mailbox()->Post([this, failure = std::move(failure)] {
    if (!lost_peer_) lost_peer_.emplace(loop_.Now() + kLostPeerPause, failure);
  });
}

void Member::SendReport(const Failure& failure) {
  if (own_verdict_ || !scheduler_) return;
  own_verdict_.emplace(loop_.Now() + kVerdictWait, failure.status);
  proto::Control report;
  *report.mutable_failure() = ToProto(failure);
  loop_.Send(*scheduler_, report);
}

void Member::Connect() {
  scheduler_ = loop_.Connect(0, config_.scheduler.ToString());
  loop_.Request(*scheduler_, hello_, [this](absl::StatusOr<proto::Control> reply) {
    if (!reply.ok()) {
      return End(WithContext(reply.status(), absl::StrFormat("%s refused this %s", SchedulerName(),
                                                             NameOf(config_.role))));
    }
    admitted_ = true;
    last_heard_ = loop_.Now();
    job_ = reply->job();
    joined_.Finish(absl::OkStatus());
  });
}

absl::Status Member::OnControl(Peer /*from*/, const proto::Control& message, Instant now) {
  last_heard_ = now;
  switch (message.body_case()) {
    case proto::Control::kWaiting:
      admitted_ = true;
      LOG_IF(INFO, !message.waiting().missing().empty()) << message.waiting().missing();
      break;
    case proto::Control::kHeartbeat:
      break;
    case proto::Control::kFailure:
      End(FromProto(message.failure()).status);
      break;
    case proto::Control::kJobDone:
      End(absl::OkStatus());
      break;
    default:
      return absl::InvalidArgumentError("the scheduler does not send this");
  }
  return absl::OkStatus();
}

void Member::OnLost(Peer /*peer*/, const absl::Status& reason, Instant now) {
  scheduler_.reset();
  if (absl::IsFailedPrecondition(reason)) {
    End(WithContext(reason, "cannot join " + SchedulerName()));
  } else if (admitted_) {
    End(absl::UnavailableError(
        absl::StrFormat("%s is gone (%s). Look at its log, and restart the job.", SchedulerName(),
                        reason.message())));
  } else {
    connect_error_ = std::string(reason.message());
    connect_at_ = now + std::clamp(connecting_.waited(now) / 4, kFirstRetry, kSlowestRetry);
  }
}

Instant Member::OnTurn(Instant now) {
  if (over_) return now;
  if (!scheduler_ && now >= connect_at_) Connect();
  if (ticker_.Due(now)) {
    if (admitted_) {
      KeepHeartbeat(now);
    } else {
      KeepConnecting(now);
    }
    if (lost_peer_ && now >= lost_peer_->first) SendReport(lost_peer_->second);
    if (own_verdict_ && now >= own_verdict_->first) End(own_verdict_->second);
  }
  return scheduler_ ? ticker_.next() : std::min(ticker_.next(), connect_at_);
}

void Member::KeepConnecting(Instant now) {
  const auto message = [&] {
    return absl::StrFormat(
        "%s has not answered for %s (%s). Start it, or check DMLC_PS_ROOT_URI and "
        "DMLC_PS_ROOT_PORT.",
        SchedulerName(), FormatSeconds(connecting_.waited(now)), connect_error_);
  };
  const Patience::Verdict verdict =
      connecting_.Check(now, config_.timeout, Patience::kQuietAtStartUp);
  LOG_IF(INFO, verdict == Patience::Verdict::kWarn) << "waiting to start: " << message();
  if (verdict == Patience::Verdict::kGiveUp) End(absl::DeadlineExceededError(message()));
}

void Member::KeepHeartbeat(Instant now) {
  if (now - last_heard_ > config_.heartbeat_timeout) {
    return End(absl::UnavailableError(absl::StrFormat(
        "%s has been silent for %s: it is frozen or cut off. Look at its host, or raise "
        "KVSTORE_HEARTBEAT_TIMEOUT.",
        SchedulerName(), FormatSeconds(now - last_heard_))));
  }
  if (now < next_heartbeat_) return;
  // Often enough, too, for a barrier to hear of progress before it times out.
  next_heartbeat_ =
      now + std::min(config_.heartbeat_timeout, config_.timeout) / kHeartbeatsPerTimeout;
  proto::Control heartbeat;
  heartbeat.mutable_heartbeat()->set_progress(progress_.load(std::memory_order_relaxed));
  loop_.Send(*scheduler_, heartbeat);
}

void Member::End(absl::Status status) {
  if (std::exchange(over_, true)) return;
  outcome_ = std::move(status);
  loop_.Stop();
}

absl::Status LostConnection(const std::string& self, const std::string& peer,
                            const absl::Status& reason) {
  return absl::UnavailableError(
      absl::StrFormat("%s lost its connection to %s (%s). Look at that node's log and at the "
                      "network between them, and restart the job.",
                      self, peer, reason.message()));
}

std::string Member::SchedulerName() const {
  return "the scheduler at " + config_.scheduler.ToString();
}

}  // namespace kvstore
