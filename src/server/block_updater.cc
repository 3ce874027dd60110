#include "server/block_updater.h"

#include <algorithm>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/status.h"
#include "ndarray/convert.h"
#include "table/patch.h"

namespace kvstore {
namespace {

PackedRows RowsOf(const KeySpec& key, const Contribution& push) {
  return *PackedRows::Parse(push.payload, WireTypeOf(key, push.record.codec), key.row_width());
}

}  // namespace

absl::Status BlockUpdater::Apply(Target target, const Rule& rule, Pushes pushes, Entry* entry,
                                 Partition::Changes* changes, Partition::Ceiling* ceiling) {
  const auto names_rows = [](const Contribution* push) { return NamesRows(push->record.op); };
  if (!std::ranges::all_of(pushes, names_rows)) return ApplyWhole(target, rule, pushes, entry);

  Block& block = *target.block;
  const RowGradients rows = SumRows(target.spec(), pushes);
  KV_RETURN_IF_ERROR(block.partition ? block.partition->Update(rule, rows, pool_, changes, ceiling)
                                     : block.parameter->UpdateRows(rule, target.info(), rows));
  if (entry == nullptr) return absl::OkStatus();
  if (block.partition ? changes->replaced != nullptr : !rule.traits().deterministic) {
    entry->op = Op::kState;
  } else if (block.partition) {
    // With the result, a follower needs no lookups, and no say in what is admitted or evicted.
    entry->op = Op::kResult;
    entry->payload = MakePatch(*block.partition, *changes, pool_);
  } else {
    entry->op = Op::kRowSum;
    entry->payload = sum_.Pack(ComputeDType(target.spec().dtype()), pool_);
  }
  return absl::OkStatus();
}

RowGradients BlockUpdater::SumRows(const KeySpec& key, Pushes pushes) {
  absl::InlinedVector<PackedRows, 16> rows;
  for (const Contribution* push : pushes) rows.push_back(RowsOf(key, *push));
  sum_.SumPushes(key, rows);
  return sum_.gradients(static_cast<int>(pushes.size()));
}

// The followers get the value if there is nothing else, or else the sum if they can repeat the
// update, or else everything.
absl::Status BlockUpdater::ApplyWhole(Target target, const Rule& rule, Pushes pushes,
                                      Entry* entry) {
  absl::InlinedVector<const std::byte*, 16> gradients;
  std::vector<Buffer> expanded;
  for (const Contribution* push : pushes) {
    const bool plain = !NamesRows(push->record.op) && push->record.codec == Codec::kNone;
    gradients.push_back(plain ? push->payload.data
                              : expanded.emplace_back(Expand(target, *push)).data);
  }
  Parameter& parameter = *target.block->parameter;
  if (entry != nullptr && rule.traits().deterministic && parameter.image().rule == rule.name() &&
      !parameter.HasOnlyValue()) {
    entry->op = Op::kSum;
    entry->payload = parameter.Sum(target.info(), gradients);
    return parameter.UpdateWithSum(rule, target.info(), entry->payload.data,
                                   static_cast<int>(gradients.size()));
  }
  KV_RETURN_IF_ERROR(parameter.Update(rule, target.info(), gradients));
  if (entry == nullptr) return absl::OkStatus();
  entry->op = parameter.HasOnlyValue() ? Op::kResult : Op::kState;
  entry->payload = parameter.value();
  return absl::OkStatus();
}

Buffer BlockUpdater::Expand(Target target, const Contribution& push) {
  const KeySpec& key = target.spec();
  Buffer whole = pool_.Take(key.ByteCount(target.block->index));
  if (!NamesRows(push.record.op)) {
    Decompress(push.record.codec, push.payload.data,
               {reinterpret_cast<float*>(whole.data), whole.size / sizeof(float)});
    return whole;
  }
  std::fill_n(whole.data, whole.size, std::byte{0});
  const PackedRows rows = RowsOf(key, push);
  const std::int64_t width = key.row_width();
  for (std::size_t i = 0; i < rows.ids.size(); ++i) {
    Convert(rows.dtype, rows.rows + i * width * SizeOf(rows.dtype), key.dtype(),
            whole.data + (rows.ids[i] * key.row_bytes() - key.ByteOffset(target.block->index)),
            width);
  }
  return whole;
}

absl::StatusOr<bool> BlockUpdater::Repeat(Target target, const Rule& rule, Op op,
                                          const Buffer& payload, int contributors) {
  Block& block = *target.block;
  const KeySpec& key = target.spec();
  if (block.partition) return op == Op::kResult && ApplyPatch(payload, *block.partition);

  Parameter& parameter = *block.parameter;
  if (op == Op::kResult) {
    if (payload.size != parameter.value().size) return false;
    parameter.TakeResult(rule, payload.data);
  } else if (op == Op::kSum) {
    if (payload.size != parameter.ComputeBytes()) return false;
    KV_RETURN_IF_ERROR(parameter.UpdateWithSum(rule, target.info(), payload.data, contributors,
                                               Parameter::Rounding::kWhenRead));
  } else {
    if (!key.has_rows()) return false;
    const auto rows = PackedRows::Parse(payload, ComputeDType(key.dtype()), key.row_width());
    if (!rows || !key.BlockHasRows(block.index, rows->ids)) return false;
    sum_.SumPushes(key, {&*rows, 1});
    KV_RETURN_IF_ERROR(parameter.UpdateRows(rule, target.info(), sum_.gradients(contributors)));
  }
  return true;
}

Buffer ReadFor(const Request& request, Target target, BufferPool& pool) {
  const Block& block = *target.block;
  if (request.record.op == Op::kPullRows) {
    const std::span<const std::int64_t> ids = IdsIn(request.payload);
    return block.partition ? block.partition->Read(ids, pool)
                           : block.parameter->ReadRows(target.info(), ids);
  }
  if (request.record.op == Op::kCountRows) {
    std::int64_t count = block.partition->CountRows();
    return pool.CopyOf({reinterpret_cast<std::byte*>(&count), sizeof(count)});
  }
  return Pulls(request.record.op) ? block.parameter->value() : Buffer{};
}

}  // namespace kvstore
