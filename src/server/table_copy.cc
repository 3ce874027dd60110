#include "server/table_copy.h"

#include <algorithm>
#include <utility>

#include "table/patch.h"

namespace kvstore {
namespace {

constexpr std::array kPieceOps = {Op::kRows, Op::kCandidates};

void SendLayout(const Partition& partition, std::uint32_t block, BatchWriter& writer) {
  const RowLayout& layout = partition.layout();
  proto::RowLayout note;
  note.set_rule(layout.rule);
  note.mutable_state_widths()->Add(layout.state_widths.begin(), layout.state_widths.end());
  writer.Add({.key = partition.spec().id(), .block = block, .op = Op::kBeginTable}, {},
             std::make_shared<Note>(Note{note.SerializeAsString()}));
}

// Whole records from `first` on. At least one, and otherwise up to `bytes`.
Buffer PieceFrom(const Partition& partition, Partition::Kind kind, std::size_t first,
                 std::size_t bytes) {
  const RecordStore& store = partition.records(kind);
  const std::size_t most = std::max<std::size_t>(bytes / store.stride(), 1);
  return SliceOf(partition.Bytes(kind), first * store.stride(),
                 std::min(most, store.size() - first) * store.stride());
}

void SortAndDropRepeats(std::vector<RecordStore::Number>& numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

}  // namespace

void SendPartition(const Partition& partition, std::uint32_t block, std::size_t piece_bytes,
                   BatchWriter& writer) {
  SendLayout(partition, block, writer);
  for (const Partition::Kind kind : Partition::kKinds) {
    const RecordStore& store = partition.records(kind);
    for (std::size_t sent = 0; sent < store.size();) {
      Buffer piece = PieceFrom(partition, kind, sent, piece_bytes);
      sent += piece.size / store.stride();
      writer.Add({.key = partition.spec().id(), .block = block, .op = kPieceOps[kind]}, piece);
    }
  }
}

Buffer LastPatchOf(const Partition& partition, BufferPool& pool) {
  return MakePatch(partition,
                   {PatchSection{partition.records(Partition::kRows).size()},
                    PatchSection{partition.records(Partition::kCandidates).size()}},
                   pool);
}

TableCopy::TableCopy(const Partition& partition, std::uint32_t block, std::size_t piece_bytes,
                     BatchWriter& writer)
    : key_(partition.spec().id()), block_(block), piece_bytes_(piece_bytes) {
  SendLayout(partition, block, writer);
}

void TableCopy::NoteChanges(const Partition::Changes& changes) {
  for (const Partition::Kind kind : Partition::kKinds) {
    std::ranges::copy_if(changes.before[kind].numbers, std::back_inserter(stale_[kind]),
                         [&](Number number) { return number < sent_[kind]; });
    // The link may be stuck for any number of rounds.
    if (stale_[kind].size() > 2 * std::size_t{sent_[kind]}) SortAndDropRepeats(stale_[kind]);
  }
}

std::size_t TableCopy::SendMore(const Partition& partition, BatchWriter& writer, BufferPool& pool) {
  std::array<PatchSection, 2> sections;
  for (const Partition::Kind kind : Partition::kKinds) {
    sent_[kind] = std::min(sent_[kind], partition.records(kind).size());
    SortAndDropRepeats(stale_[kind]);
    sections[kind] = {sent_[kind], stale_[kind]};
  }
  const Buffer patch = MakePatch(partition, sections, pool);
  writer.Add({.key = key_, .block = block_, .op = Op::kPatch}, patch);
  stale_ = {};

  // At least as many new bytes are sent as were patched, so the copy ends however fast the rows
  // change.
  std::size_t added = 0;
  done_ = true;
  for (const Partition::Kind kind : Partition::kKinds) {
    const RecordStore& store = partition.records(kind);
    while (sent_[kind] < store.size() && added < patch.size) {
      // If the van held the records themselves, the next update would copy them all.
      Buffer piece = pool.CopyOf(PieceFrom(partition, kind, sent_[kind], piece_bytes_));
      sent_[kind] += static_cast<Number>(piece.size / store.stride());
      added += piece.size;
      writer.Add({.key = key_, .block = block_, .op = kPieceOps[kind]}, piece);
    }
    done_ &= sent_[kind] == store.size();
  }
  return patch.size + added;
}

bool StagePiece(const std::shared_ptr<const KeySpec>& table, const Batch& batch, std::size_t index,
                StagedPartitions& staged) {
  const Record& record = batch.records[index];
  const std::pair place(record.key, record.block);
  if (record.op == Op::kBeginTable) {
    proto::RowLayout note;
    if (record.note >= batch.notes.size() ||
        !note.ParseFromString(batch.notes[record.note].encoded))
      return false;
    RowLayout layout = {note.rule(), {note.state_widths().begin(), note.state_widths().end()}};
    if (table->table() == nullptr || !layout.Fits(*table)) return false;
    staged.insert_or_assign(place, Partition(table, std::move(layout)));
    return true;
  }
  const auto begun = staged.find(place);
  if (begun == staged.end()) return false;
  const Buffer piece = batch.Payload(index);
  if (record.op == Op::kPatch) return ApplyPatch(piece, begun->second);
  RecordStore& store = begun->second.MutableRecords(
      record.op == Op::kRows ? Partition::kRows : Partition::kCandidates);
  if (piece.size % store.stride() != 0) return false;
  store.Append({piece.data, piece.size});
  return true;
}

}  // namespace kvstore
