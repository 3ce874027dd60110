#include "server/key_directory.h"

#include "absl/strings/str_format.h"
#include "base/status.h"

namespace kvstore {

void KeyDirectory::Declare(int rank, const proto::Control& request, Instant now) {
  absl::StatusOr<KeySpec> spec = KeySpec::FromProto(request.declare().key());
  if (!spec.ok()) return context_.Send(rank, ReplyTo(request.request_id(), spec.status()));
  if (rank != 0) {
    Waiter waiter{rank, request.request_id(), request.declare().epoch(), *std::move(spec),
                  Patience(now)};
    if (!TryAnswer(waiter)) waiters_.push_back(std::move(waiter));
    return;
  }
  std::unique_ptr<StoredKey>& key = keys_[spec->id()];
  if (!key) key = std::make_unique<StoredKey>(*spec, context_.options.map, context_.options.server);
  Answer(rank, request.request_id(), *key, *spec);
  // Every server hears of each key, also one that gets none of its blocks.
  for (Waiter& waiter : waiters_) waiter.patience.NoteProgress(now);
  AnswerWaiters();
}

void KeyDirectory::Fill(StoredKey& key, Block& block, const std::byte* value, Instant now) {
  if (block.parameter) return;
  block.parameter.emplace(key.spec.dtype(), key.spec.ElementCount(block.index), value,
                          context_.pool);
  for (Waiter& waiter : waiters_) waiter.patience.NoteProgress(now);
  if (--key.unfilled == 0) AnswerWaiters();
}

absl::Status KeyDirectory::DeclareCollective(const proto::Declare& collective) {
  // Every worker sends this, and has finished the last collective call when any of them does.
  if (collective_epoch_ >= collective.epoch()) return absl::OkStatus();
  const absl::StatusOr<KeySpec> spec = KeySpec::FromProto(collective.key());
  KV_RETURN_IF_ERROR(spec.status());
  collective_epoch_ = collective.epoch();
  std::unique_ptr<StoredKey>& key = keys_[kCollectiveKey];
  key = std::make_unique<StoredKey>(spec->AsCollective(), context_.options.map,
                                    context_.options.server);
  for (Block& block : key->blocks) {
    block.parameter.emplace(spec->dtype(), spec->ElementCount(block.index), nullptr, context_.pool);
  }
  key->unfilled = 0;
  return absl::OkStatus();
}

void KeyDirectory::AnswerWaiters() {
  waiters_.remove_if([this](const Waiter& waiter) { return TryAnswer(waiter); });
}

bool KeyDirectory::TryAnswer(const Waiter& waiter) {
  if (const StoredKey* key = Find(waiter.spec.id())) {
    if (key->unfilled == 0) Answer(waiter.rank, waiter.request, *key, waiter.spec);
    return key->unfilled == 0;
  }
  if (!context_.attendance.Absent(0, waiter.spec.id(), waiter.epoch)) return false;
  const absl::Status never = absl::NotFoundError(absl::StrFormat(
      "%s gets its first value from worker 0, which has %s without calling Init for it. Call Init "
      "with the same keys on every worker.",
      waiter.spec.Label(),
      context_.attendance.Closed(0) ? "closed" : "entered Join or a collective call"));
  context_.Send(waiter.rank, ReplyTo(waiter.request, never));
  return true;
}

void KeyDirectory::Answer(int rank, std::uint64_t request, const StoredKey& key,
                          const KeySpec& asked) {
  proto::Control reply = ReplyTo(request, key.spec.CheckSameKey(asked));
  *reply.mutable_declared()->mutable_key() = key.spec.ToProto();
  reply.mutable_declared()->set_needs_value(key.unfilled > 0);
  context_.Send(rank, reply);
}

void KeyDirectory::CheckStalls(Instant now) {
  for (Waiter& waiter : waiters_) {
    context_.CheckStall(waiter.patience, now, [&](const std::string& waited) {
      return std::pair(
          absl::StrFormat("%s: Init of worker %d has waited %s for worker 0's value. Call Init "
                          "with the same keys on every worker, or raise KVSTORE_TIMEOUT.",
                          waiter.spec.Label(), waiter.rank, waited),
          0);
    });
  }
}

}  // namespace kvstore
