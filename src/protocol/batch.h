#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/memory.h"
#include "kvstore/van.h"
#include "protocol/key_spec.h"

namespace kvstore {

// Tensor traffic, in both directions, is batches of records. A record concerns one block, and its
// reply is the same record with the block's value or nothing as payload.
//
//   header: frame prefix, counts, Record..., (stamp, length, proto::Settings)...
//   body:   the records' payloads, each starting at a multiple of kPayloadAlignment

inline constexpr std::size_t kPayloadAlignment = 8;

enum class Op : std::uint16_t { kInit, kPull, kPush, kPushPull, kSkip, kSkipPull };

inline bool Pushes(Op op) { return op == Op::kPush || op == Op::kPushPull; }
inline bool SendsValue(Op op) { return op == Op::kInit || Pushes(op); }
inline bool Pulls(Op op) { return op == Op::kPull || op == Op::kPushPull || op == Op::kSkipPull; }
inline bool EntersRound(Op op) { return op != Op::kInit && op != Op::kPull; }

struct Record {
  KeyId key = 0;
  // Counts the sender's pushes and skips of this key within `epoch`.
  std::uint64_t round = 0;
  std::uint64_t payload_bytes = 0;
  std::uint32_t block = 0;
  // Counts the times that all workers have joined.
  std::uint32_t epoch = 0;
  Op op = Op::kPull;
  // A push's index into the batch's settings.
  std::uint16_t settings = 0;
  std::uint32_t padding = 0;
};
static_assert(std::has_unique_object_representations_v<Record> && sizeof(Record) == 40);

// What a request takes from its sender's window, until the server gives it back.
inline std::uint64_t CreditFor(Op op, std::size_t block_bytes) {
  return sizeof(Record) + (op == Op::kSkip ? 0 : block_bytes);
}

struct WireSettings {
  // A serialised proto::Settings.
  std::string encoded;
  // A Lamport time, by which an asynchronous store tells the newest settings.
  std::uint64_t stamp = 0;
};

struct Batch {
  // From a server: credit given back, and the newest stamp that it has seen.
  std::uint64_t credit = 0;
  std::uint64_t newest_stamp = 0;
  std::vector<Record> records;
  std::vector<WireSettings> settings;
  // Of each record's payload in `body`.
  std::vector<std::size_t> offsets;
  Buffer body;

  // Checks that the batch is consistent in itself; whether its keys exist is for the receiver.
  static absl::StatusOr<Batch> Parse(std::string_view content, Buffer body);

  const std::byte* PayloadData(std::size_t index) const { return body.data + offsets[index]; }
  Buffer Payload(std::size_t index) const {
    return SliceOf(body, offsets[index], records[index].payload_bytes);
  }
};

// The record of a batch that has just one, read before its body arrives.
std::optional<Record> PeekSoleRecord(std::string_view header);

// A message and the rank of the worker or server that it is for.
struct Outgoing {
  int to;
  Message message;
};

// Packs records for one peer. Small payloads are copied together; a large one travels alone,
// uncopied.
class BatchWriter {
 public:
  // `pool` and `out`, which receives the finished messages, outlive the writer.
  BatchWriter(int peer, BufferPool& pool, std::vector<Outgoing>& out)
      : peer_(peer), pool_(&pool), out_(&out) {}

  void Add(Record record, Buffer payload, const std::shared_ptr<const WireSettings>& settings = {});
  void GiveCredit(std::uint64_t bytes) { credit_ += bytes; }
  void NoteStamp(std::uint64_t newest) { newest_stamp_ = newest; }

  bool empty() const { return records_.empty() && credit_ == 0; }
  // Sends whatever is waiting, even credit alone.
  void Flush();

 private:
  Buffer JoinPayloads();

  int peer_;
  BufferPool* pool_;
  std::vector<Outgoing>* out_;
  std::uint64_t credit_ = 0;
  std::uint64_t newest_stamp_ = 0;
  std::vector<Record> records_;
  std::vector<std::shared_ptr<const WireSettings>> settings_;
  std::size_t settings_bytes_ = 0;
  // Those that are not empty.
  std::vector<Buffer> payloads_;
  std::size_t body_bytes_ = 0;
};

}  // namespace kvstore
