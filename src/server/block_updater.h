#pragma once

#include <span>

#include "server/entry.h"
#include "server/stored_key.h"
#include "table/row_sum.h"

namespace kvstore {

// Changes a block's contents by a round: a primary's by the pushes, and a follower's by the entry
// that this made of them. It fails only if a user's updater does, and throws if memory runs out.
class BlockUpdater {
 public:
  using Pushes = std::span<const Contribution* const>;

  explicit BlockUpdater(BufferPool& pool) : pool_(pool) {}

  // Gives `entry`, if there is one, the op and payload that cost the followers least. A partition
  // needs `changes` for that.
  absl::Status Apply(Target target, const Rule& rule, Pushes pushes, Entry* entry,
                     Partition::Changes* changes = nullptr, Partition::Ceiling* ceiling = nullptr);
  // Returns false if the payload does not fit the block.
  absl::StatusOr<bool> Repeat(Target target, const Rule& rule, Op op, const Buffer& payload,
                              int contributors);

 private:
  absl::Status ApplyWhole(Target target, const Rule& rule, Pushes pushes, Entry* entry);
  // The push as a gradient for all of the block.
  Buffer Expand(Target target, const Contribution& push);
  RowGradients SumRows(const KeySpec& key, Pushes pushes);

  BufferPool& pool_;
  RowSum sum_;
};

// The payload that answers a request.
Buffer ReadFor(const Request& request, Target target, BufferPool& pool);

}  // namespace kvstore
