#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "protocol/job_map.h"
#include "worker/call.h"
#include "worker/row_transfer.h"

namespace kvstore {

// A bit for each lane.
using LaneSet = std::uint32_t;
static_assert(kMostLanes <= 32);

// A call on one key or a list of them, from when it is made until every block has been answered.
// The lanes that have its blocks share it, and the last of them to finish ends it.
struct Transfer {
  struct Part {
    std::shared_ptr<const KeySpec> key;
    // With at most one source.
    CallMemory memory;
    std::shared_ptr<const Note> settings;
    Compression compression;
    LaneSet lanes = 1;
    // Optional. Guarded by the transfer's mutex.
    std::shared_ptr<ReplySummary> summary;
    // If the op names rows.
    std::unique_ptr<RowTransfer> rows;
    // In a list, what later uses of its arrays wait for. It lasts until `done` has finished.
    Completion* claim = nullptr;
    mutable int lanes_ended = 0;

    // For each of `lanes`, when all its blocks have been answered. The last finishes the claim.
    void EndLane() const;
  };

  // With no parts yet. All have the op, the priority and the bounds of `first`.
  explicit Transfer(const Call& first)
      : op(first.op),
        priority(first.priority),
        min_version(first.min_version),
        max_staleness(first.max_staleness) {}

  // Takes the call's key and settings.
  void Add(Call& call, const JobMap& map, Completion* claim = nullptr);
  // For each of `lanes`, when all its blocks have been answered. The last lets go of the arrays,
  // and is told to finish `done`.
  bool EndLane();

  const Op op;
  const int priority;
  const std::uint64_t min_version;
  const std::uint64_t max_staleness;
  absl::InlinedVector<Part, 1> parts;
  const std::shared_ptr<Completion> done = std::make_shared<Completion>();
  LaneSet lanes = 0;
  // Another transfer, or a GPU, still uses one of the arrays. See Pipeline::Unblock.
  std::atomic<bool> blocked = false;
  std::atomic<int> lanes_ended = 0;
  std::mutex mutex;
};

}  // namespace kvstore
