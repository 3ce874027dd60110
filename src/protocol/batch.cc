#include "protocol/batch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "protocol/frame.h"

namespace kvstore {
namespace {

constexpr std::size_t kFullBatchRecords = 512;

struct Counts {
  std::uint64_t credit;
  std::uint64_t newest_stamp;
  std::uint32_t records;
  std::uint32_t notes;
};

struct NotePrefix {
  std::uint64_t stamp;
  std::uint64_t length;
};

template <typename T>
void Append(std::string& bytes, const T* items, std::size_t count = 1) {
  bytes.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

template <typename T>
bool Consume(std::string_view& bytes, T& item) {
  if (bytes.size() < sizeof(T)) return false;
  bytes.copy(reinterpret_cast<char*>(&item), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return true;
}

}  // namespace

absl::StatusOr<Batch> Batch::Parse(std::string_view content, Buffer body) {
  const auto cut_short = [] { return absl::InvalidArgumentError("its header is cut short"); };
  Counts counts{};
  if (!Consume(content, counts) || counts.records > content.size() / sizeof(Record)) {
    return cut_short();
  }
  Batch batch{.credit = counts.credit, .newest_stamp = counts.newest_stamp};
  batch.records.resize(counts.records);
  batch.offsets.reserve(counts.records);
  std::size_t end = 0;
  for (Record& record : batch.records) {
    Consume(content, record);
    if (record.op > Op::kPatch || record.codec > Codec::kTwoBit) {
      return absl::InvalidArgumentError("an operation is unknown");
    }
    // An empty payload takes no padding.
    const std::size_t offset = record.payload_bytes > 0 ? NextPayloadOffset(end) : end;
    if (offset > body.size || record.payload_bytes > body.size - offset) {
      return absl::InvalidArgumentError("its body is cut short");
    }
    batch.offsets.push_back(offset);
    end = offset + record.payload_bytes;
  }
  for (std::uint32_t i = 0; i < counts.notes; ++i) {
    NotePrefix prefix{};
    if (!Consume(content, prefix) || prefix.length > content.size()) return cut_short();
    batch.notes.push_back({std::string(content.substr(0, prefix.length)), prefix.stamp});
    content.remove_prefix(prefix.length);
  }
  if (!content.empty() || end != body.size) return absl::InvalidArgumentError("it is too long");
  batch.body = std::move(body);
  return batch;
}

PeekedRecords::PeekedRecords(std::string_view header) {
  std::optional<Frame> frame = ParseFrame(header);
  Counts counts{};
  if (frame && frame->version == kWireVersion && frame->kind == FrameKind::kBatch &&
      Consume(frame->content, counts)) {
    bytes_ = frame->content.substr(0, counts.records * sizeof(Record));
  }
}

Record PeekedRecords::operator[](std::size_t index) const {
  Record record;
  std::string_view rest = bytes_.substr(index * sizeof(Record));
  Consume(rest, record);
  return record;
}

void BatchWriter::Add(Record record, const Buffer& payload,
                      const std::shared_ptr<const Note>& note) {
  if (payload.size == 0 || TravelsAlone(payload.size)) return AddInPlace(record, payload, note);
  if (!packing_) {
    if (body_.size > 0) Flush();
    body_ = pool_->Take(kLongestPackedBody);
    body_.size = 0;
    packing_ = true;
  }
  const std::size_t offset = NextPayloadOffset(body_.size);
  // A reused buffer's old contents must not leave the process in the padding.
  std::fill(body_.data + body_.size, body_.data + offset, std::byte{0});
  std::memcpy(body_.data + offset, payload.data, payload.size);
  body_.size = offset + payload.size;
  AddRecord(record, payload.size, note);
}

void BatchWriter::AddInPlace(Record record, const Buffer& payload,
                             const std::shared_ptr<const Note>& note) {
  if (payload.size == 0) return AddRecord(record, 0, note);
  const bool alone = TravelsAlone(payload.size);
  const std::size_t offset = NextPayloadOffset(body_.size);
  if (!alone && body_.size > 0 && payload.owner == body_.owner &&
      payload.data == body_.data + offset) {
    body_.size = offset + payload.size;
  } else {
    if (alone ? !records_.empty() : body_.size > 0) Flush();
    body_ = payload;
  }
  AddRecord(record, payload.size, note);
  if (alone) Flush();
}

void BatchWriter::AddRecord(Record record, std::size_t payload_bytes,
                            const std::shared_ptr<const Note>& note) {
  if (note) {
    const auto known = std::find(notes_.begin(), notes_.end(), note);
    record.note = static_cast<std::uint16_t>(known - notes_.begin());
    if (known == notes_.end()) {
      notes_.push_back(note);
      note_bytes_ += sizeof(NotePrefix) + note->encoded.size();
    }
  }
  record.payload_bytes = payload_bytes;
  records_.push_back(record);
  if (body_.size + note_bytes_ >= kFullBatchBytes || records_.size() >= kFullBatchRecords) Flush();
}

void BatchWriter::Flush() {
  if (empty()) return;
  const Counts counts{std::exchange(credit_, 0), newest_stamp_,
                      static_cast<std::uint32_t>(records_.size()),
                      static_cast<std::uint32_t>(notes_.size())};
  std::string header = FramePrefix(FrameKind::kBatch);
  header.reserve(header.size() + sizeof(Counts) + records_.size() * sizeof(Record) + note_bytes_);
  Append(header, &counts);
  Append(header, records_.data(), records_.size());
  for (const auto& note : notes_) {
    const NotePrefix prefix{note->stamp, note->encoded.size()};
    Append(header, &prefix);
    header += note->encoded;
  }
  // A short body moves to a small buffer: many may queue up, each holding a full-sized one.
  if (std::exchange(packing_, false) && body_.size < kLongestPackedBody / 4)
    body_ = pool_->CopyOf(body_);
  out_->push_back({peer_, {std::move(header), std::exchange(body_, {})}});
  records_.clear();
  notes_.clear();
  note_bytes_ = 0;
}

}  // namespace kvstore
