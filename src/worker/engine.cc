#include "worker/engine.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"
#include "ndarray/access.h"
#include "node/pending_reply.h"

namespace kvstore {
namespace {

absl::Status WaitFor(const Ledger::Completions& completions) {
  absl::Status status;
  // Later ones first: then the caller sleeps about once, not once for each.
  for (auto it = completions.rbegin(); it != completions.rend(); ++it) {
    status.Update((*it)->Wait(Completion::Stage::kSettled));
  }
  return status;
}

}  // namespace

Engine::Engine(const Config& config, const proto::Job& job, ShardMap map, Member& member,
               std::unique_ptr<Van> network)
    : config_(config),
      self_{Role::kWorker, job.rank()},
      member_(member),
      map_(std::move(map)),
      links_(config, job, loop_, std::move(network)) {}

absl::Status Engine::Connect() {
  member_.ended()->OnDone([this, mailbox = loop_.mailbox()](const absl::Status& verdict) {
    mailbox->Post([this, verdict] {
      // The program may be in a long step, and not see the error for a while.
      LOG_IF(ERROR, !verdict.ok()) << "the job has failed: " << verdict.message();
      StopWith(verdict);
    });
  });
  thread_ = std::thread([this] { Run(); });
  return connected_.Wait();
}

void Engine::Stop() {
  if (!thread_.joinable()) return;
  loop_.mailbox()->Post([this] { StopWith(absl::OkStatus()); });
  thread_.join();
}

void Engine::StopWith(const absl::Status& status) {
  outcome_.Update(status);
  loop_.Stop();
}

void Engine::Run() {
  ForbidBlockingOnThisThread();
  if (const absl::Status thrown = loop_.Run(*this); !thrown.ok()) {
    outcome_ = WithContext(thrown, Describe(self_));
    member_.Report({outcome_, self_});
  }
  outcome_.Update(member_.health());
  outcome_.Update(StoreIsClosed());
  pipeline_.reset();
  Ledger::Completions unfinished;
  {
    const std::lock_guard lock(mutex_);
    refusal_ = outcome_;
    unfinished = ledger_.Unsettled();
  }
  stopped_.Finish(outcome_);
  if (!connected_.done()) connected_.Finish(outcome_);
  for (const auto& completion : unfinished) {
    if (!completion->done()) completion->Finish(outcome_);
  }
}

absl::StatusOr<std::shared_ptr<Completion>> Engine::Start(const Call& call) {
  auto done = std::make_shared<Completion>();
  const auto transfer = std::make_shared<Transfer>(Transfer{.key = call.key,
                                                            .op = call.op,
                                                            .settings = call.settings,
                                                            .priority = call.priority,
                                                            .done = done});
  if (call.source != nullptr) transfer->source = ArrayAccess::Bytes(*call.source);
  if (call.target != nullptr) transfer->target = ArrayAccess::Bytes(*call.target);
  std::unique_lock lock(mutex_);
  Ledger::Account& account = ledger_.For(call.key->id());
  while (const std::shared_ptr<Completion> oldest = account.Backlog(*call.key)) {
    if (!MayBlock()) break;
    lock.unlock();
    KV_RETURN_IF_ERROR(oldest->Wait(Completion::Stage::kSettled));
    lock.lock();
  }
  KV_RETURN_IF_ERROR(refusal_);
  if (call.source != nullptr) KV_RETURN_IF_ERROR(ArrayAccess::TakeFailedWrite(*call.source));

  Ledger::Completions after;
  if (call.source != nullptr) {
    ArrayAccess::BeginTransfer(*call.source, Access::kRead, &account, done, after);
  }
  if (call.target != nullptr) {
    ArrayAccess::BeginTransfer(*call.target, Access::kWrite, &account, done, after);
  }
  account.Add(done);
  if (!MayBlock()) ++started_by_callbacks_;
  Enqueue(transfer, after);
  return done;
}

void Engine::Enqueue(const std::shared_ptr<Transfer>& transfer, const Ledger::Completions& after) {
  transfer->blocked = !after.empty();
  loop_.mailbox()->Post([this, transfer] { pipeline_->Add(transfer); });
  if (after.empty()) return;
  // Weak, because what it follows may belong to another store and outlast this one.
  Completion::All(after)->OnDone([this, waiting = std::weak_ptr(transfer),
                                  mailbox = loop_.mailbox()](const absl::Status& earlier) {
    mailbox->Post([this, waiting, earlier] {
      const std::shared_ptr<Transfer> next = waiting.lock();
      if (earlier.ok()) return pipeline_->Unblock(*next);
      const std::string context =
          absl::StrFormat("%s: %s needs an array whose earlier transfer failed", Describe(self_),
                          next->key->Label());
      member_.Report({WithContext(earlier, context), self_});
    });
  });
}

absl::Status Engine::WaitAll() {
  std::unique_lock lock(mutex_);
  std::uint64_t seen = 0;
  do {
    seen = started_by_callbacks_;
    const Ledger::Completions unsettled = ledger_.Unsettled();
    lock.unlock();
    KV_RETURN_IF_ERROR(WaitFor(unsettled));
    lock.lock();
  } while (seen != started_by_callbacks_);
  return health();
}

absl::Status Engine::SitOut(bool for_good) {
  std::unique_lock lock(mutex_);
  KV_RETURN_IF_ERROR(refusal_);
  if (for_good) refusal_ = StoreIsClosed();
  const Ledger::Completions unfinished = ledger_.Unsettled();
  loop_.mailbox()->Post([this, for_good] {
    pipeline_->SitOut(for_good);
    CarryOutEffects();
  });
  lock.unlock();
  return WaitFor(unfinished);
}

void Engine::Resume() {
  loop_.mailbox()->Post([this] { pipeline_->Resume(); });
}

absl::StatusOr<std::vector<proto::Control>> Engine::Ask(const proto::Control& request) {
  std::vector<PendingReply> pending(config_.num_servers);
  for (int server = 0; server < config_.num_servers; ++server) {
    loop_.mailbox()->Post([this, server, request, callback = pending[server].MakeCallback()] {
      loop_.Request(links_.PeerOf(server), request, [this, server, callback](auto reply) {
        silences_[server].NoteProgress(loop_.Now());
        callback(std::move(reply));
      });
    });
  }
  std::vector<proto::Control> replies;
  absl::Status refusal;
  for (int server = 0; server < config_.num_servers; ++server) {
    absl::StatusOr<proto::Control> reply = pending[server].Take();
    if (absl::IsCancelled(reply.status())) return AwaitStop();
    refusal.Update(reply.status());
    if (reply.ok()) replies.push_back(*std::move(reply));
  }
  KV_RETURN_IF_ERROR(refusal);
  member_.NoteProgress();
  return replies;
}

void Engine::Tell(proto::Control message) {
  loop_.mailbox()->Post([this, message = std::move(message)] {
    for (int server = 0; server < config_.num_servers; ++server) {
      loop_.Send(links_.PeerOf(server), message);
    }
  });
}

void Engine::NoteStamp(std::uint64_t stamp) {
  std::uint64_t known = newest_stamp();
  while (stamp > known && !newest_stamp_.compare_exchange_weak(known, stamp)) {
  }
}

absl::Status Engine::OnControl(Peer from, const proto::Control& message, Instant now) {
  const std::optional<int> server = links_.ServerAt(from);
  if (!server || !pipeline_ || !message.has_waiting()) {
    return absl::InvalidArgumentError("a worker does not expect it");
  }
  silences_[*server].NoteProgress(now);
  LOG_IF(WARNING, !message.waiting().missing().empty()) << message.waiting().missing();
  return absl::OkStatus();
}

absl::Status Engine::OnBatch(Peer from, Batch batch, Instant now) {
  const std::optional<int> server = links_.ServerAt(from);
  if (!server || !pipeline_) return absl::InvalidArgumentError("it answers no request");
  KV_RETURN_IF_ERROR(pipeline_->OnBatch(*server, batch));
  silences_[*server].NoteProgress(now);
  NoteStamp(batch.newest_stamp);
  member_.NoteProgress();
  return absl::OkStatus();
}

Buffer Engine::Place(Peer from, std::string_view header, std::size_t size) {
  const std::optional<int> server = links_.ServerAt(from);
  return server && pipeline_ ? pipeline_->Place(*server, header, size) : Buffer{};
}

void Engine::OnLost(Peer peer, const absl::Status& reason, Instant now) {
  links_.OnLost(peer, reason, now);
}

Instant Engine::OnTurn(Instant now) {
  const bool tick = ticker_.Due(now);
  if (links_.failure()) {
    if (!std::exchange(reported_, true)) member_.ReportLostPeer(*links_.failure());
  } else if (!links_.ready()) {
    links_.KeepConnecting(now);
  } else if (!pipeline_) {
    pipeline_.emplace(map_, links_.Windows());
    silences_.resize(config_.num_servers, Patience(now));
    connected_.Finish(absl::OkStatus());
  }
  if (pipeline_) {
    if (tick) CheckSilences(now);
    pipeline_->Flush();
    CarryOutEffects();
  }
  return ticker_.next();
}

// A server that waits for other workers says so, and keeps that deadline itself.
void Engine::CheckSilences(Instant now) {
  for (int server = 0; server < config_.num_servers; ++server) {
    Patience& silence = silences_[server];
    const bool transferring = pipeline_->Awaits(server);
    if (!transferring && !loop_.AwaitsReply(links_.PeerOf(server))) {
      silence.NoteProgress(now);
      continue;
    }
    // This wait has its own deadline, with a better message than a barrier's.
    member_.NoteProgress();
    const Patience::Verdict verdict =
        silence.Check(now, config_.timeout, Patience::kQuietInTraining);
    if (verdict == Patience::Verdict::kKeepWaiting) continue;
    const std::string message = absl::StrFormat(
        "%s has waited %s for %s to answer about %s, though its heartbeats go on. Look for a stuck "
        "updater there, or raise KVSTORE_TIMEOUT.",
        Describe(self_), FormatSeconds(silence.waited(now)), links_.NameOf(server),
        transferring ? pipeline_->AwaitedKey(server) : "a request");
    if (verdict == Patience::Verdict::kWarn) {
      LOG(WARNING) << message;
    } else {
      member_.Report({absl::DeadlineExceededError(message), NodeId{Role::kServer, server}});
    }
  }
}

void Engine::CarryOutEffects() {
  Pipeline::Effects& effects = pipeline_->effects();
  for (auto& [server, message] : effects.messages) {
    loop_.Send(links_.PeerOf(server), std::move(message));
  }
  effects.messages.clear();
  for (const auto& completion : effects.finished) completion->Finish(absl::OkStatus());
  effects.finished.clear();
}

}  // namespace kvstore
