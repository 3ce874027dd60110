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
  for (auto it = completions.rbegin(); it != completions.rend(); ++it) status.Update((*it)->Wait());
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
    unfinished = ledger_.Unfinished();
  }
  stopped_.Finish(outcome_);
  if (!connected_.done()) connected_.Finish(outcome_);
  for (const auto& completion : unfinished) completion->Finish(outcome_);
}

absl::StatusOr<std::shared_ptr<Completion>> Engine::Start(const Call& call) {
  auto done = std::make_shared<Completion>();
  const auto transfer = std::make_shared<Transfer>(Transfer{.key = call.key,
                                                            .op = call.op,
                                                            .settings = call.settings,
                                                            .priority = call.priority,
                                                            .done = done});
  std::unique_lock lock(mutex_);
  Ledger::Account& account = ledger_.For(call.key->id());
  while (const std::shared_ptr<Completion> oldest = account.Backlog(*call.key)) {
    if (!MayBlock()) break;
    lock.unlock();
    KV_RETURN_IF_ERROR(oldest->Wait());
    lock.lock();
  }
  KV_RETURN_IF_ERROR(refusal_);

  Ledger::Completions after;
  if (call.source != nullptr) {
    transfer->source = ArrayAccess::Bytes(*call.source);
    ArrayAccess::BeginTransfer(*call.source, Access::kRead, &account, done, after);
  }
  if (call.target != nullptr) {
    transfer->target = ArrayAccess::Bytes(*call.target);
    ArrayAccess::BeginTransfer(*call.target, Access::kWrite, &account, done, after);
  }
  account.Add(done);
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
  const Ledger::Completions unfinished = ledger_.Unfinished();
  lock.unlock();
  KV_RETURN_IF_ERROR(WaitFor(unfinished));
  return health();
}

absl::Status Engine::SitOut(bool for_good) {
  std::unique_lock lock(mutex_);
  KV_RETURN_IF_ERROR(refusal_);
  if (for_good) refusal_ = StoreIsClosed();
  const Ledger::Completions unfinished = ledger_.Unfinished();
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
  const Instant asked_at = Clock::now();
  std::vector<PendingReply> pending(config_.num_servers);
  for (int server = 0; server < config_.num_servers; ++server) {
    loop_.mailbox()->Post([this, server, request, callback = pending[server].MakeCallback()] {
      loop_.Request(links_.PeerOf(server), request, callback);
    });
  }
  std::vector<proto::Control> replies;
  absl::Status refusal;
  for (int server = 0; server < config_.num_servers; ++server) {
    if (!pending[server].ArrivesBy(asked_at + Timeout())) {
      member_.Report(NoAnswer(server, "a request", Timeout()));
      return stopped_.Wait();
    }
    absl::StatusOr<proto::Control> reply = pending[server].Take();
    if (absl::IsCancelled(reply.status())) return stopped_.Wait();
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

absl::Status Engine::OnControl(Peer /*from*/, const proto::Control& /*message*/, Instant /*now*/) {
  return absl::InvalidArgumentError("a worker expects only replies");
}

absl::Status Engine::OnBatch(Peer from, Batch batch, Instant now) {
  const std::optional<int> server = links_.ServerAt(from);
  if (!server || !pipeline_) return absl::InvalidArgumentError("it answers no request");
  KV_RETURN_IF_ERROR(pipeline_->OnBatch(*server, batch, now));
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
  const bool tick = ticker_.Due(now).has_value();
  if (links_.failure()) {
    if (!std::exchange(reported_, true)) member_.ReportLostPeer(*links_.failure());
  } else if (!links_.ready()) {
    links_.KeepConnecting(now);
  } else if (!pipeline_) {
    pipeline_.emplace(map_, links_.Windows());
    connected_.Finish(absl::OkStatus());
  }
  if (pipeline_) {
    if (tick) CheckStalls(now);
    pipeline_->Flush(now);
    CarryOutEffects();
  }
  return ticker_.next();
}

void Engine::CheckStalls(Instant now) {
  const std::optional<Pipeline::Stall> stall = pipeline_->CheckStalls(now, Timeout());
  if (!stall) return;
  const Failure failure = NoAnswer(stall->server, stall->label, stall->waited);
  LOG_IF(WARNING, !stall->fatal) << failure.status.message();
  if (stall->fatal) member_.Report(failure);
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

Failure Engine::NoAnswer(int server, const std::string& subject, Duration waited) const {
  return {absl::DeadlineExceededError(absl::StrFormat(
              "%s has waited %s for %s to answer about %s. That server's log says which workers it "
              "lacks; if none, its updater is stuck or slower than KVSTORE_TIMEOUT.",
              Describe(self_), FormatSeconds(waited), links_.NameOf(server), subject)),
          NodeId{Role::kServer, server}};
}

}  // namespace kvstore
