#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "server/sessions.h"
#include "table/partition.h"

// Copies a table's partition to a follower, on the lane's thread. Replicator sends it in pieces,
// and Follower assembles them beside its present copy. The kState entry that follows puts the
// result in that copy's place.
namespace kvstore {

// Sends all the pieces at once, with no copy. Each has about `piece_bytes`.
void SendPartition(const Partition& partition, std::uint32_t block, std::size_t piece_bytes,
                   BatchWriter& writer);

// Makes the payload of that kState entry.
Buffer LastPatchOf(const Partition& partition, BufferPool& pool);

// Sends the pieces a few at a time, while the partition goes on changing. Every step changes every
// partition, so training would otherwise wait for all of a joining copy.
class TableCopy {
 public:
  // Sends the first piece.
  TableCopy(const Partition& partition, std::uint32_t block, std::size_t piece_bytes,
            BatchWriter& writer);

  bool IsOf(KeyId key, std::uint32_t block) const { return key == key_ && block == block_; }
  // Call this after each update that has kept the rows' layout.
  void NoteChanges(const Partition::Changes& changes);
  // Returns the bytes sent. If it is done() then, the kState must follow before the next update.
  std::size_t SendMore(const Partition& partition, BatchWriter& writer, BufferPool& pool);
  bool done() const { return done_; }

 private:
  using Number = RecordStore::Number;

  KeyId key_;
  std::uint32_t block_;
  std::size_t piece_bytes_;
  // By kind, how many records the follower has, and which of them have changed since.
  std::array<Number, 2> sent_ = {};
  std::array<std::vector<Number>, 2> stale_;
  bool done_ = false;
};

// The follower's side. Returns false if the piece is malformed.
bool StagePiece(const std::shared_ptr<const KeySpec>& table, const Batch& batch, std::size_t index,
                StagedPartitions& staged);

}  // namespace kvstore
