#pragma once

#include <span>

#include "server/entry.h"
#include "server/stored_key.h"
#include "table/block_access.h"

namespace kvstore {

// Decides what a round's log entry holds. Primary calls Apply, which updates the block and fills in
// the entry; Follower calls Repeat, which makes the same change from that entry. Both run on the
// lane's thread. They fail only if a user's updater does, and throw if memory runs out.
class BlockUpdater {
 public:
  using Pushes = std::span<const Contribution* const>;

  explicit BlockUpdater(BufferPool& pool) : pool_(pool) {}

  // Unless `entry` is null, gives it the op and payload that cost the followers least. A
  // partition's entry is made from `changes`, which then must not be null.
  absl::Status Apply(Target target, const Rule& rule, Pushes pushes, Entry* entry,
                     Partition::Changes* changes = nullptr, Partition::Ceiling* ceiling = nullptr);
  // Returns false if the payload does not fit the block.
  absl::StatusOr<bool> Repeat(Target target, const Rule& rule, Op op, const Buffer& payload,
                              int contributors);

 private:
  absl::Status ApplyWhole(const BlockView& block, const Rule& rule,
                          std::span<const BlockPush> pushes, Entry* entry);

  BufferPool& pool_;
  RowSum sum_;
};

// The payload of the reply to a request, from the block's present contents.
Buffer ReadFor(const Request& request, Target target, BufferPool& pool);

}  // namespace kvstore
