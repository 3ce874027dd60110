#include "server/shard_store.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "base/status.h"

namespace kvstore {
namespace {

constexpr Duration kSlowestKeepAlive = std::chrono::seconds(1);

// Larger gradients were placed in the server's own memory.
bool MayBeBorrowed(std::size_t bytes) { return bytes > 0 && bytes <= KeySpec::kBlockBytes; }

}  // namespace

ShardStore::ShardStore(ShardOptions options, const Registry& registry)
    : context_(std::move(options)),
      directory_(context_),
      rules_(registry),
      paces_(context_.options.num_workers) {
  for (int rank = 0; rank < context_.options.num_workers; ++rank) {
    writers_.emplace_back(rank, context_.pool, context_.effects.messages);
  }
}

absl::Status ShardStore::OnBatch(int rank, Batch batch, Instant now) {
  Settings settings;
  for (const WireSettings& wire : batch.settings) {
    auto bound = rules_.Bind(wire.encoded);
    if (absl::IsDataLoss(bound.status())) return bound.status();
    if (!bound.ok()) {
      // SetLearningRate does not ask the servers, so an updater's own check can refuse only here.
      context_.Fail({bound.status(), NodeId{Role::kWorker, rank}});
      return absl::OkStatus();
    }
    settings.push_back(*std::move(bound));
  }
  absl::InlinedVector<Target, 1> targets;
  targets.reserve(batch.records.size());
  for (const Record& record : batch.records) {
    const absl::StatusOr<Target> target = Check(rank, record, settings);
    KV_RETURN_IF_ERROR(target.status());
    targets.push_back(*target);
  }

  if (reinterpret_cast<std::uintptr_t>(batch.body.data) % kPayloadAlignment != 0) {
    batch.body = context_.pool.CopyOf(batch.body);
  }
  for (const WireSettings& wire : batch.settings)
    newest_stamp_ = std::max(newest_stamp_, wire.stamp);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Record& record = batch.records[i];
    const auto [key, block] = targets[i];
    Contribution request{.rank = rank,
                         .record = record,
                         .credit = CreditFor(record.op, key->spec.ByteCount(record.block))};
    if (Pushes(record.op)) {
      request.gradient = batch.Payload(i);
      request.settings = settings[record.settings];
    }
    if (EntersRound(record.op) && IsSynchronous(*key)) {
      Contribute(targets[i], std::move(request), now);
    } else if (Pushes(record.op)) {
      ApplyAtOnce(targets[i], request, batch.settings[record.settings].stamp);
    } else {
      if (record.op == Op::kInit) directory_.Fill(*key, *block, batch.PayloadData(i), now);
      Reply(*block, request);
    }
  }
  return absl::OkStatus();
}

Buffer ShardStore::Place(std::string_view header, std::size_t size) {
  if (size <= KeySpec::kBlockBytes) return {};
  const std::optional<Record> record = PeekSoleRecord(header);
  const StoredKey* key = record ? directory_.Find(record->key) : nullptr;
  return key != nullptr && size == key->spec.nbytes() ? context_.pool.Take(size) : Buffer{};
}

absl::StatusOr<ShardStore::Target> ShardStore::Check(int rank, const Record& record,
                                                     const Settings& settings) {
  StoredKey* key = directory_.Find(record.key);
  Block* block = key != nullptr ? key->Find(record.block) : nullptr;
  if (block == nullptr) return absl::NotFoundError("this server holds no such block");
  const auto refuse = [&](const char* why) {
    return absl::InvalidArgumentError(absl::StrFormat("%s, block %d, from worker %d: %s",
                                                      key->spec.Label(), record.block, rank, why));
  };
  if (record.payload_bytes != (SendsValue(record.op) ? key->spec.ByteCount(record.block) : 0)) {
    return refuse("its size is wrong");
  }
  if (record.op == Op::kInit ? rank != 0 : !block->parameter) {
    return refuse("the first value must come first, and from worker 0");
  }
  if (Pushes(record.op)) {
    if (record.settings >= settings.size()) return refuse("it has no settings");
    if (settings[record.settings]->rule->traits().whole_tensor && key->spec.num_blocks() > 1) {
      return refuse("its updater needs the whole tensor");
    }
  }
  if (EntersRound(record.op) && IsSynchronous(*key)) {
    const bool current = record.epoch == block->epoch && record.round == block->round;
    const bool starts_epoch = record.epoch > block->epoch && record.round == 0 && !block->open;
    if (!current && !starts_epoch) return refuse("its round is not open");
  }
  return Target{key, block};
}

bool ShardStore::IsSynchronous(const StoredKey& key) const {
  return context_.options.synchronous || key.spec.id() == kCollectiveKey;
}

void ShardStore::Contribute(Target target, Contribution contribution, Instant now) {
  const auto [key, block] = target;
  const int rank = contribution.rank;
  const Record record = contribution.record;
  if (!block->open && record.epoch > block->epoch) {
    block->epoch = record.epoch;
    block->round = 0;
  }
  // A duplicate counts once, even if its twin in the same batch has just closed the round.
  if (record.epoch != block->epoch || record.round != block->round ||
      (block->open && block->open->Has(rank))) {
    return WriterTo(rank).GiveCredit(contribution.credit);
  }
  if (!block->open) {
    block->open.emplace(context_.options.num_workers);
    ++key->open_rounds;
  }
  key->patience.NoteProgress(now);
  const std::size_t index = block->open->Add(std::move(contribution));
  Pace& pace = paces_[rank];
  ++pace.waiting;
  CloseIfComplete(target);
  if (!block->open) return;
  if (pace.ahead || !MayBeBorrowed(record.payload_bytes)) {
    Park(block->open->at(index));
  } else {
    block->open->at(index).in_grace = true;
    if (pace.unparked++ == 0) ++workers_unparked_;
    unparked_.push_back(
        {now + kGraceBeforeParking, record.key, record.block, record.epoch, record.round, index});
  }
}

void ShardStore::CloseIfComplete(Target target) {
  StoredKey& key = *target.key;
  Block& block = *target.block;
  const auto absent = [&](int rank) {
    return context_.attendance.Absent(rank, key.spec.id(), block.epoch);
  };
  if (!block.open || !block.open->Complete(absent)) return;
  Round::Contributions round = std::move(*block.open).Close();
  block.open.reset();
  --key.open_rounds;
  ++block.round;
  ++block.rounds_closed;

  absl::InlinedVector<const std::byte*, 16> gradients;
  const Contribution* first = nullptr;
  for (Contribution& contribution : round) {
    EndGrace(contribution);
    --paces_[contribution.rank].waiting;
    paces_[contribution.rank].ahead = false;
    if (!contribution.settings) continue;
    if (first == nullptr) first = &contribution;
    WarnIfSettingsDiffer(key, *first, contribution);
    gradients.push_back(contribution.gradient.data);
  }
  if (first != nullptr && !Update(target, *first->settings->rule, gradients)) return;
  for (const Contribution& contribution : round) Reply(block, contribution);
}

void ShardStore::CloseCompleteRounds(StoredKey& key) {
  if (key.open_rounds == 0) return;
  for (Block& block : key.blocks) CloseIfComplete({&key, &block});
}

void ShardStore::WarnIfSettingsDiffer(const StoredKey& key, const Contribution& first,
                                      const Contribution& other) {
  if (first.settings == other.settings || warned_of_settings_ ||
      first.settings->encoded == other.settings->encoded) {
    return;
  }
  warned_of_settings_ = true;
  context_.effects.warnings.push_back(absl::StrFormat(
      "%s: worker %d pushed with %s, but worker %d with %s. The lowest rank's settings apply, now "
      "and whenever workers disagree. Make the same optimizer calls on every worker.",
      key.spec.Label(), first.rank, first.settings->Describe(), other.rank,
      other.settings->Describe()));
}

void ShardStore::ApplyAtOnce(Target target, const Contribution& push, std::uint64_t stamp) {
  Block& block = *target.block;
  if (const std::pair age(stamp, -push.rank);
      !block.settings || age > block.stamp_and_negated_rank) {
    block.settings = push.settings;
    block.stamp_and_negated_rank = age;
  }
  const std::byte* gradient = push.gradient.data;
  if (Update(target, *block.settings->rule, {&gradient, 1})) Reply(block, push);
}

bool ShardStore::Update(Target target, const Rule& rule, Gradients gradients) {
  const KeySpec& spec = target.key->spec;
  const BlockInfo info{spec.name(), spec.shape(), spec.ElementOffset(target.block->index)};
  const absl::Status status = target.block->parameter->Update(rule, info, gradients);
  if (!status.ok()) context_.Fail({status, NodeId{Role::kServer, context_.options.server}});
  return status.ok();
}

std::optional<Instant> ShardStore::Park(Instant now) {
  for (; !unparked_.empty(); unparked_.pop_front()) {
    const Unparked& oldest = unparked_.front();
    StoredKey* key = directory_.Find(oldest.key);
    Block* block = key != nullptr ? key->Find(oldest.block) : nullptr;
    if (block == nullptr || !block->open || block->epoch != oldest.epoch ||
        block->round != oldest.round) {
      continue;
    }
    Contribution& contribution = block->open->at(oldest.index);
    Pace& pace = paces_[contribution.rank];
    pace.ahead |= now >= oldest.until || workers_unparked_ == context_.options.num_workers;
    if (!pace.ahead) return oldest.until;
    EndGrace(contribution);
    Park(contribution);
  }
  return std::nullopt;
}

void ShardStore::Park(Contribution& contribution) {
  Buffer& gradient = contribution.gradient;
  if (gradient.size == 0) gradient = {};
  if (MayBeBorrowed(gradient.size)) gradient = context_.pool.CopyOf(gradient);
  WriterTo(contribution.rank).GiveCredit(std::exchange(contribution.credit, 0));
}

void ShardStore::EndGrace(Contribution& contribution) {
  if (std::exchange(contribution.in_grace, false) && --paces_[contribution.rank].unparked == 0) {
    --workers_unparked_;
  }
}

void ShardStore::Reply(const Block& block, const Contribution& request) {
  BatchWriter& writer = WriterTo(request.rank);
  writer.GiveCredit(request.credit);
  writer.NoteStamp(newest_stamp_);
  writer.Add(request.record, Pulls(request.record.op) ? block.parameter->value() : Buffer{});
}

BatchWriter& ShardStore::WriterTo(int rank) {
  if (writers_[rank].empty()) unflushed_.push_back(rank);
  return writers_[rank];
}

void ShardStore::Flush() {
  for (const int rank : unflushed_) writers_[rank].Flush();
  unflushed_.clear();
}

absl::Status ShardStore::OnControl(int rank, const proto::Control& message, Instant now) {
  switch (message.body_case()) {
    case proto::Control::kCheckSettings:
      OnCheckSettings(rank, message);
      break;
    case proto::Control::kDeclare:
      directory_.Declare(rank, message, now);
      break;
    case proto::Control::kCollective:
      return directory_.DeclareCollective(message.collective());
    case proto::Control::kSitOut:
      context_.attendance.SitOut(rank, message.sit_out());
      for (const auto& [id, key] : directory_.keys()) CloseCompleteRounds(*key);
      directory_.AnswerWaiters();
      break;
    case proto::Control::kRelease:
      for (const KeyId id : message.release().keys()) {
        context_.attendance.Release(rank, id);
        if (StoredKey* key = directory_.Find(id)) CloseCompleteRounds(*key);
      }
      break;
    default:
      return absl::InvalidArgumentError("a server does not expect it from a worker");
  }
  return absl::OkStatus();
}

void ShardStore::OnCheckSettings(int rank, const proto::Control& request) {
  const auto bound = rules_.Bind(request.check_settings().SerializeAsString());
  proto::Control reply = ReplyTo(request.request_id(), bound.status());
  if (bound.ok()) {
    const RuleTraits& traits = (*bound)->rule->traits();
    proto::Traits& answer = *reply.mutable_traits();
    answer.set_whole_tensor(traits.whole_tensor);
    answer.set_accepts_integers(traits.accepts_integers);
    answer.set_has_learning_rate(traits.has_learning_rate);
    answer.set_num_states(traits.num_states);
    answer.set_newest_stamp(newest_stamp_);
  }
  context_.Send(rank, reply);
}

void ShardStore::CheckStalls(Instant now) {
  const std::vector<std::string>& warnings = context_.effects.warnings;
  const std::size_t earlier_warnings = warnings.size();
  directory_.CheckStalls(now);
  CheckRoundStalls(now);

  const bool warned = warnings.size() > earlier_warnings;
  if (!warned && now < next_keep_alive_) return;
  next_keep_alive_ = now + std::min(context_.options.timeout / 8, kSlowestKeepAlive);
  proto::Control notice;
  notice.mutable_waiting()->set_missing(warned ? warnings.back() : "");
  for (int rank = 0; rank < context_.options.num_workers; ++rank) {
    if (paces_[rank].waiting > 0 || directory_.Waits(rank)) context_.Send(rank, notice);
  }
}

void ShardStore::CheckRoundStalls(Instant now) {
  // A late worker stalls all its keys at once; one of them tells the story.
  const std::size_t earlier_warnings = context_.effects.warnings.size();
  for (const auto& entry : directory_.keys()) {
    StoredKey& key = *entry.second;
    if (key.open_rounds == 0) continue;
    context_.CheckStall(key.patience, now, [&](const std::string& waited) {
      const Block& block = *std::find_if(key.blocks.begin(), key.blocks.end(),
                                         [](const Block& each) { return each.open.has_value(); });
      std::vector<int> missing;
      for (int rank = 0; rank < context_.options.num_workers; ++rank) {
        if (!block.open->Has(rank) &&
            !context_.attendance.Absent(rank, key.spec.id(), block.epoch)) {
          missing.push_back(rank);
        }
      }
      return std::pair(
          absl::StrFormat("%s, round %d: no push from %s for %s. Make every worker Push or Skip "
                          "each key every step, or Join when it runs out of data; or raise "
                          "KVSTORE_TIMEOUT.",
                          key.spec.Label(), block.rounds_closed + 1,
                          DescribeRanks(Role::kWorker, missing), waited),
          missing.front());
    });
  }
  std::vector<std::string>& warnings = context_.effects.warnings;
  if (const std::size_t stalled = warnings.size() - earlier_warnings; stalled > 1) {
    warnings.resize(earlier_warnings + 1);
    absl::StrAppendFormat(&warnings.back(), " %d more keys wait too.", stalled - 1);
  }
}

}  // namespace kvstore
