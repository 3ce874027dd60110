#include "server/follower.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "server/table_copy.h"
#include "table/patch.h"

namespace kvstore {
namespace {

absl::Status Malformed() { return absl::InternalError("a primary sent a malformed entry."); }

}  // namespace

absl::Status Follower::OnEntries(SessionId from, const Batch& batch) {
  Sessions::Session& primary = *context_.sessions.Find(from);
  rounds_.assign(batch.notes.size(), std::nullopt);
  for (std::size_t i = 0; i < batch.records.size() && !context_.effects.failure; ++i) {
    const Record& record = batch.records[i];
    if (IsPiece(record.op)) {
      KV_RETURN_IF_ERROR(TakePiece(primary, batch, i));
      continue;
    }
    const absl::StatusOr<bool> applied = Apply(primary, batch, i);
    KV_RETURN_IF_ERROR(applied.status());
    if (*applied) {
      context_.sessions.GiveCredit(from, 1);
    } else {
      context_.sessions.Refuse(Answer{from, ReplyRecord::To(record), /*credit=*/1});
    }
  }
  return absl::OkStatus();
}

absl::Status Follower::TakePiece(Sessions::Session& primary, const Batch& batch,
                                 std::size_t index) {
  if (batch.records[index].op == Op::kArray) {
    primary.arrays.push_back(Keep(batch.Payload(index)));
    return absl::OkStatus();
  }
  const StoredKey* key = directory_.Find(batch.records[index].key);
  return key != nullptr && StagePiece(key->spec, batch, index, primary.partitions)
             ? absl::OkStatus()
             : Malformed();
}

absl::StatusOr<bool> Follower::Apply(Sessions::Session& primary, const Batch& batch,
                                     std::size_t index) {
  const auto record = batch.records[index].As<EntryRecord>();
  Pieces pieces = {std::exchange(primary.arrays, {})};
  if (record.op == Op::kState)
    pieces.partition = primary.partitions.extract({record.key, record.block});
  if (record.ends_copying != 0) primary.partitions.clear();
  if (record.op < Op::kConfirm) return Malformed();
  // An entry with state id 0 is about no block, and only asks for a confirmation. A key can be
  // unknown only if it is a scratch key that has been replaced.
  StoredKey* key = directory_.Find(record.key);
  if (record.state_id_after == 0 || (key == nullptr && IsScratch(record.key))) return true;
  if (key == nullptr || record.block >= key->spec->num_blocks()) return Malformed();
  // A deposed sender gets this server's newer map before the confirmation, and so ignores it.
  const Copies copies = context_.map->CopiesOf(record.key, record.block);
  if (copies.primary != primary.slot || !copies.HasFollower(context_.self)) return true;

  const Target target = directory_.FindOrAdd(*key, record.block);
  Block& block = *target.block;
  if (record.op != Op::kState && block.state_id != record.state_id_before &&
      !block.RollBackTo(record.state_id_before)) {
    return block.partition && block.state_id - record.state_id_after <= record.changes_since;
  }
  block.undo.clear();
  if (record.op == Op::kConfirm) return true;
  if (record.note >= batch.notes.size()) return Malformed();
  KV_RETURN_IF_ERROR(record.op == Op::kState ? ApplyState(target, batch, index, std::move(pieces))
                                             : ApplyRound(target, batch, index));
  block.state_id = record.state_id_after;
  memory_.Recharge(target);
  return true;
}

absl::Status Follower::ApplyRound(Target target, const Batch& batch, std::size_t index) {
  const Record& record = batch.records[index];
  Block& block = *target.block;
  std::optional<ParsedRound>& parsed = rounds_[record.note];
  if (!parsed) {
    if (!parsed.emplace().round.ParseFromString(batch.notes[record.note].encoded))
      return Malformed();
    const absl::StatusOr<StampedSettings> settings = Bind(parsed->round.settings());
    KV_RETURN_IF_ERROR(settings.status());
    parsed->settings = *settings;
  }
  const auto& [round, settings] = *parsed;
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < context_.num_workers(); };
  if (!block.filled() || !std::ranges::all_of(round.ranks(), is_rank) ||
      !std::ranges::all_of(round.vacant(), is_rank)) {
    return Malformed();
  }
  const int first_rank = round.ranks().empty() ? 0 : round.ranks(0);
  if (round.recount() != 0) {
    block.clocks.Recount(round.epoch(), first_rank, round.recount());
    return absl::OkStatus();
  }
  for (const int rank : round.ranks()) ++block.applied[rank];
  if (round.ranks().empty()) {
    for (std::uint64_t& applied : block.applied) ++applied;
  }
  if (context_.BoundsStaleness(target.spec())) {
    block.clocks.Tick(round.epoch(), first_rank,
                      std::span(round.vacant().data(), round.vacant_size()));
  }
  if (!settings.bound) return absl::OkStatus();

  ++block.version;
  if (!context_.HasRounds(target.spec())) block.settings = settings;
  const absl::StatusOr<bool> fits = updater_.Repeat(target, *settings.bound->rule, record.op,
                                                    batch.Payload(index), round.contributors());
  KV_RETURN_IF_ERROR(fits.status());
  return *fits ? absl::OkStatus() : Malformed();
}

absl::Status Follower::ApplyState(Target target, const Batch& batch, std::size_t index,
                                  Pieces pieces) {
  proto::BlockState state;
  if (!state.ParseFromString(batch.notes[batch.records[index].note].encoded) ||
      state.applied_size() != context_.num_workers()) {
    return Malformed();
  }
  const absl::StatusOr<StampedSettings> settings = Bind(state.settings());
  KV_RETURN_IF_ERROR(settings.status());
  Block& block = *target.block;
  block.applied.assign(state.applied().begin(), state.applied().end());
  block.version = state.version();
  block.settings = *settings;
  block.clocks = Clocks(state.clocks());

  block.peak_cost = BytesFromWire(state.peak_cost());
  if (state.empty()) {
    block.Clear();
    return absl::OkStatus();
  }
  const Buffer payload = batch.Payload(index);
  const bool fits =
      target.spec().table() == nullptr
          ? TakeImage(target, state, payload, pieces.arrays)
          : pieces.partition &&
                ApplyPatch(payload, block.partition.emplace(std::move(pieces.partition.mapped())));
  return fits ? absl::OkStatus() : Malformed();
}

bool Follower::TakeImage(Target target, const proto::BlockState& state, const Buffer& value,
                         const std::vector<Buffer>& arrays) {
  const KeySpec& spec = target.spec();
  Block& block = *target.block;
  if (state.arrays().empty() || value.size != spec.ByteCount(block.index) ||
      std::ranges::count(state.arrays(), true) != std::ssize(arrays)) {
    return false;
  }
  BlockImage image{.value = Keep(value), .rule = state.rule(), .step = state.step()};
  image.state.resize(state.arrays_size() - 1);
  auto next = arrays.begin();
  for (int i = 0; i < state.arrays_size(); ++i) {
    if (state.arrays(i)) (i == 0 ? image.master : image.state[i - 1]) = *next++;
  }
  block.parameter.emplace(spec.dtype(), spec.ElementCount(block.index), std::move(image),
                          context_.pool);
  return std::ranges::all_of(
      arrays, [&](const Buffer& array) { return array.size == block.parameter->ComputeBytes(); });
}

absl::StatusOr<StampedSettings> Follower::Bind(const proto::StampedSettings& settings) {
  if (settings.encoded().empty()) return StampedSettings{};
  auto bound = context_.rules.Bind(settings.encoded());
  KV_RETURN_IF_ERROR(bound.status());
  context_.sessions.NoteStamp(settings.stamp());
  return StampedSettings{*std::move(bound), settings.stamp(), settings.rank()};
}

Buffer Follower::Keep(const Buffer& payload) {
  return payload.size > KeySpec::kBlockBytes ? payload : context_.pool.CopyOf(payload);
}

}  // namespace kvstore
