#pragma once

#include <optional>
#include <vector>

#include "server/block_updater.h"
#include "server/key_directory.h"
#include "server/lane_memory.h"

namespace kvstore {

// A backup's or joining copy's side of replication: applies a primary's entries, and confirms them.
class Follower {
 public:
  Follower(ShardContext& context, KeyDirectory& directory, BlockUpdater& updater,
           LaneMemory& memory)
      : context_(context), directory_(directory), updater_(updater), memory_(memory) {}

  // Fails if the batch is malformed or cannot be applied; the copy is then of no more use.
  absl::Status OnEntries(SessionId from, const Batch& batch);

 private:
  struct ParsedRound {
    proto::Round round;
    StampedSettings settings;
  };

  // What has come ahead of a kState.
  struct Pieces {
    std::vector<Buffer> arrays;
    StagedPartitions::node_type partition;
  };

  absl::Status TakePiece(Sessions::Session& primary, const Batch& batch, std::size_t index);
  // Returns false if this copy is not where the entry starts from.
  absl::StatusOr<bool> Apply(Sessions::Session& primary, const Batch& batch, std::size_t index);
  absl::Status ApplyRound(Target target, const Batch& batch, std::size_t index);
  absl::Status ApplyState(Target target, const Batch& batch, std::size_t index, Pieces pieces);
  // Returns false if the parts do not fit the block.
  bool TakeImage(Target target, const proto::BlockState& state, const Buffer& value,
                 const std::vector<Buffer>& arrays);
  absl::StatusOr<StampedSettings> Bind(const proto::StampedSettings& settings);
  Buffer Keep(const Buffer& payload);

  ShardContext& context_;
  KeyDirectory& directory_;
  BlockUpdater& updater_;
  LaneMemory& memory_;
  // The batch's notes, as far as they have been needed.
  std::vector<std::optional<ParsedRound>> rounds_;
};

}  // namespace kvstore
