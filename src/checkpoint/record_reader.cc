#include "checkpoint/record_reader.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/errors.h"
#include "checkpoint/nan_scan.h"

namespace kvstore::checkpoint {

RecordReader::RecordReader(const Piece& piece, Partition::Kind kind)
    : piece_(piece), kind_(kind), stride_(piece.Stride(kind)) {}

bool RecordReader::NextBatch() {
  buffer_.erase(buffer_.begin(),
                buffer_.begin() + static_cast<std::ptrdiff_t>(ids_.size() * stride_));
  // Read whole chunks, so that none is read and verified twice.
  const std::uint64_t end = piece_.arrays[kind_]->bytes;
  while (buffer_.size() < stride_ && offset_ < end) {
    const std::size_t bytes = std::min(kChunkBytes, end - offset_);
    buffer_.resize(buffer_.size() + bytes);
    ThrowIfError(piece_.Read(kind_, offset_, std::span(buffer_).last(bytes)));
    offset_ += bytes;
  }
  ids_.resize(buffer_.size() / stride_);
  for (std::size_t i = 0; i < ids_.size(); ++i) Check(i);
  if (kind_ == Partition::kRows && offset_ == end && live_ != piece_.partition->live_rows) {
    Refuse(absl::StrFormat("has %d live rows instead of %d", live_, piece_.partition->live_rows));
  }
  return !ids_.empty();
}

void RecordReader::Check(std::size_t i) {
  const RecordHead head = RecordHead::Of(record(i));
  if (piece_.key->BlockOfRow(head.id) != piece_.block) {
    Refuse(absl::StrFormat("has id %d, which belongs to another partition", head.id));
  }
  if (head.stamp > piece_.partition->counters.clock) {
    Refuse(absl::StrFormat("has id %d with a stamp that is ahead of the clock", head.id));
  }
  ids_[i] = head.id;
  live_ += HasExpired(i) ? 0 : 1;
}

bool RecordReader::HasExpired(std::size_t i) const {
  return IsExpired(*piece_.key->table(), piece_.partition->counters.clock,
                   RecordHead::Of(record(i)));
}

void RecordReader::RefuseRepeated(std::int64_t id) const {
  Refuse(absl::StrFormat("has id %d twice", id));
}

void RecordReader::Refuse(const std::string& flaw) const {
  throw ToError(Damaged(
      piece_.file->path(),
      absl::StrFormat("tensor '%s' %s", TensorName(*piece_.key, piece_.block, kind_), flaw)));
}

std::optional<std::string> VerifyRecords(const Piece& piece) {
  std::optional<std::string> nan;
  for (const Partition::Kind kind : Partition::kKinds) {
    std::vector<std::int64_t> ids;
    ids.reserve(piece.arrays[kind]->bytes / piece.Stride(kind));
    RecordReader reader(piece, kind);
    const NanScan scan(piece, kind);
    while (reader.NextBatch()) {
      ids.insert(ids.end(), reader.ids().begin(), reader.ids().end());
      if (!nan) nan = scan.Find({reader.record(0), reader.ids().size() * scan.stride()});
    }
    std::ranges::sort(ids);
    const auto repeated = std::ranges::adjacent_find(ids);
    if (repeated != ids.end()) reader.RefuseRepeated(*repeated);
  }
  return nan;
}

}  // namespace kvstore::checkpoint
