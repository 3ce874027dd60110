#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "protocol/codec.h"
#include "protocol/key_spec.h"

// The records that batches are made of, each about one block. A client sends requests to a block's
// primary, and gets exactly one reply to each while its connection lasts. A primary sends entries
// to the block's other copies. All three are views of one wire layout, so a receiver chooses the
// view by who has sent the record.
namespace kvstore {

enum class Op : std::uint8_t {
  // From a client to a block's primary.
  kInit,
  kPull,
  kPush,
  kPushPull,
  kSkip,
  kSkipPull,
  // Distinct ids as payload, and the answer has their rows.
  kPullRows,
  // Distinct ids, and then a row for each.
  kPushRows,
  // The answer has a partition's number of rows, as an int64.
  kCountRows,
  // Waits for the block's first value. A reader's also waits a moment for `version`.
  kProbe,

  // The answer of a server that is not the primary, or of a copy that cannot apply an entry.
  kRefused,

  // Entries, from a primary to a block's other copies.
  kConfirm,  // No change.
  kSum,      // A round, by its sum if anyone pushed. The note is a proto::Round.
  kRowSum,   // The same for a matrix's rows, laid out as in a push.
  kResult,   // A round, by the new value, or a partition's patch. The same note.
  kState,    // The whole block, with the value or a last patch as payload. The note is a
             // proto::BlockState.

  // Pieces of the next kState, and no entries by themselves.
  kArray,       // One of a block's other arrays.
  kBeginTable,  // An empty partition. The note is a proto::RowLayout.
  kRows,        // Records to be added to it,
  kCandidates,  // of either kind.
  kPatch,       // What has changed in those that it has.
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
  // Differs each time that a record is sent, and comes back in its reply.
  std::uint32_t ticket = 0;
  Op op = Op::kPull;
  // Of a push.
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
  // How many times all workers have met.
  std::uint32_t epoch = 0;
  // How many pushes and skips of this key the sender's rank has made before.
  std::uint64_t sequence = 0;
  // A probe waits until the block has had this many updates.
  std::uint64_t min_version = 0;
  // A pull waits until no worker is more than this many pushes behind the sender.
  std::uint64_t max_staleness = kAnyStaleness;
};

// It has the request's op, or kRefused.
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
  // How many pushes and skips of the asker's rank the block has taken in.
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
  // 1 in the entry that follows all that a primary has to copy under a map. It is about no block.
  std::uint32_t ends_copying = 0;
  // The block's marks before and after the change. An entry about no block has neither.
  std::uint64_t state_id_before = 0;
  std::uint64_t state_id_after = 0;
  // In an entry that is sent again: how far the primary's mark has moved on from `mark_after`.
  std::uint64_t marks_since = 0;
};

template <typename View>
constexpr bool kIsRecordView = std::has_unique_object_representations_v<View> &&
                               sizeof(View) == sizeof(Record) &&
                               offsetof(View, ticket) == offsetof(Record, ticket) &&
                               offsetof(View, note) == offsetof(Record, note);
static_assert(sizeof(Record) == 56 && kIsRecordView<RequestRecord> && kIsRecordView<ReplyRecord> &&
              kIsRecordView<EntryRecord>);

}  // namespace kvstore
