#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "protocol/codec.h"
#include "protocol/key_spec.h"

// The fixed-size records that batches are made of, each about one block. A client sends requests to
// a block's primary, and gets exactly one reply to each while its connection lasts. A primary sends
// log entries to the block's followers. All three are views of one wire layout, so the receiving
// lane chooses the view by who has sent the record.
namespace kvstore {

enum class Op : std::uint8_t {
  // Requests, from a client to a block's primary.
  kInit,
  kPull,
  kPush,
  kPushPull,
  kSkip,
  kSkipPull,
  // The payload is distinct ids, and the reply has their rows.
  kPullRows,
  // The payload is distinct ids, and then a row for each.
  kPushRows,
  // The reply has a partition's number of rows, as an int64.
  kCountRows,
  // Waits for the block's first value. A reader's probe also waits a moment for `min_version`.
  kProbe,

  // The reply of a server that is not the primary, or of a follower that cannot apply a log entry.
  kRefused,

  // Log entries, from a primary to a block's followers.
  kConfirm,  // Changes nothing, and only asks for a confirmation.
  kSum,      // A round, as its sum if anyone pushed. The note is a proto::Round.
  kRowSum,   // Like kSum, for a matrix's rows, laid out as in a push.
  kResult,   // A round, as the new value or a partition's patch. The note is a proto::Round.
  kState,    // The whole block, with the value or a last patch as payload. The note is a
             // proto::BlockState.

  // Pieces of the next kState, which are not log entries by themselves.
  kArray,       // One of a block's arrays other than its value.
  kBeginTable,  // An empty partition. The note is a proto::RowLayout.
  kRows,        // Row records to add to that partition.
  kCandidates,  // Candidate records to add to it.
  kPatch,       // Changes to the records that it has been sent.
};

inline bool IsRequest(Op op) { return op <= Op::kProbe; }
inline bool IsPiece(Op op) { return op >= Op::kArray; }
inline bool NamesRows(Op op) { return op == Op::kPullRows || op == Op::kPushRows; }
inline bool Pushes(Op op) { return op == Op::kPush || op == Op::kPushPull || op == Op::kPushRows; }
inline bool SendsValue(Op op) { return op == Op::kInit || Pushes(op); }
inline bool Pulls(Op op) {
  return op == Op::kPull || op == Op::kPushPull || op == Op::kSkipPull || op == Op::kPullRows;
}
inline bool EntersRound(Op op) { return Pushes(op) || op == Op::kSkip || op == Op::kSkipPull; }

// The fields that every view starts with.
struct Record {
  template <typename View>
  View As() const {
    return std::bit_cast<View>(*this);
  }

  KeyId key = 0;
  std::uint64_t payload_bytes = 0;
  std::uint32_t block = 0;
  // The ticket differs each time that a record is sent, and comes back in its reply.
  std::uint32_t ticket = 0;
  Op op = Op::kPull;
  // The encoding of a push's payload.
  Codec codec = Codec::kNone;
  // An index into the batch's notes.
  std::uint16_t note = 0;
  // Only a view gives these a meaning.
  std::array<std::uint32_t, 7> view_fields = {};
};

inline constexpr std::uint64_t kAnyStaleness = std::numeric_limits<std::uint64_t>::max();

struct RequestRecord {
  operator Record() const { return std::bit_cast<Record>(*this); }

  KeyId key = 0;
  std::uint64_t payload_bytes = 0;
  std::uint32_t block = 0;
  std::uint32_t ticket = 0;
  Op op = Op::kPull;
  Codec codec = Codec::kNone;
  std::uint16_t note = 0;
  // The number of barriers that all workers have passed.
  std::uint32_t epoch = 0;
  // How many pushes and skips of this key the sender's rank has made before.
  std::uint64_t sequence = 0;
  // A probe waits until the block has had this many updates.
  std::uint64_t min_version = 0;
  // A pull waits until no worker is more than this many pushes behind the sender.
  std::uint64_t max_staleness = kAnyStaleness;
};

// A reply has its request's op, or kRefused.
struct ReplyRecord {
  operator Record() const { return std::bit_cast<Record>(*this); }
  static ReplyRecord To(const Record& request) {
    return {.key = request.key, .block = request.block, .ticket = request.ticket, .op = request.op};
  }

  KeyId key = 0;
  std::uint64_t payload_bytes = 0;
  std::uint32_t block = 0;
  std::uint32_t ticket = 0;
  Op op = Op::kPull;
  Codec codec = Codec::kNone;
  std::uint16_t note = 0;
  // For how many microseconds a server with a timeline has held the request.
  std::uint32_t held_us = 0;
  // How many pushes and skips from the requester's rank the block has applied.
  std::uint64_t applied = 0;
  // How many updates the block has had.
  std::uint64_t version = 0;
  // How many rows a partition has refused.
  std::uint64_t refused_rows = 0;
};

struct EntryRecord {
  operator Record() const { return std::bit_cast<Record>(*this); }

  KeyId key = 0;
  std::uint64_t payload_bytes = 0;
  std::uint32_t block = 0;
  std::uint32_t ticket = 0;
  Op op = Op::kConfirm;
  Codec codec = Codec::kNone;
  std::uint16_t note = 0;
  // 1 in the log entry that follows all that a primary has to copy under a map. It names no block.
  std::uint32_t ends_copying = 0;
  // The block's state ids before and after the change. An entry that names no block has neither.
  std::uint64_t state_id_before = 0;
  std::uint64_t state_id_after = 0;
  // In an entry that is sent again, how far the primary's state id is beyond `state_id_after`.
  std::uint64_t changes_since = 0;
};

template <typename View>
constexpr bool kIsRecordView =
    std::has_unique_object_representations_v<View> && sizeof(View) == sizeof(Record) &&
    offsetof(View, ticket) == offsetof(Record, ticket) &&
    offsetof(View, note) == offsetof(Record, note);
static_assert(sizeof(Record) == 56 && kIsRecordView<RequestRecord> && kIsRecordView<ReplyRecord> &&
              kIsRecordView<EntryRecord>);

}  // namespace kvstore
