#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "node/timeline.h"
#include "worker/key_queues.h"

namespace kvstore {

// Records the phases of each block's request as consecutive spans of the Timeline, and does nothing
// if that is null. Pipeline and its parts call it on the lane's thread.
class BlockSpans {
 public:
  explicit BlockSpans(Timeline* timeline) : timeline_(timeline) {}

  void Begin(BlockRef block) {
    if (timeline_ != nullptr) Since(block) = timeline_->Now();
  }

  // Ends a span, and begins the next.
  void End(BlockRef block, Timeline::Phase phase) {
    if (timeline_ == nullptr) return;
    const Timeline::Time now = timeline_->Now();
    Add(block, phase, std::exchange(Since(block), now), now);
  }

  // Ends a round trip, during which the server has `held` the request for so long. Two hosts'
  // clocks cannot tell how the rest divides between the two ways, so each gets half.
  void EndRoundTrip(BlockRef block, Timeline::Time held) {
    if (timeline_ == nullptr) return;
    const Timeline::Time now = timeline_->Now();
    const Timeline::Time sent = std::exchange(Since(block), now);
    const Timeline::Time one_way = std::max<Timeline::Time>(now - sent - held, 0) / 2;
    Add(block, Timeline::Phase::kNetwork, sent, sent + one_way);
    if (held > 0) Add(block, Timeline::Phase::kWaiting, sent + one_way, now - one_way);
    Add(block, Timeline::Phase::kNetwork, now - one_way, now);
  }

 private:
  void Add(BlockRef block, Timeline::Phase phase, Timeline::Time begin, Timeline::Time end) {
    timeline_->Add(block.spec(), block.index, phase, begin, end);
  }
  // Scratch keys share their entries, since only one of them is in use at a time.
  Timeline::Time& Since(BlockRef block) {
    return since_[{IsScratch(block.spec().id()) ? 0 : block.spec().id(), block.index}];
  }

  Timeline* timeline_;
  absl::flat_hash_map<std::pair<KeyId, std::uint32_t>, Timeline::Time> since_;
};

}  // namespace kvstore
