#include "worker/transfer.h"

#include <bit>

namespace kvstore {
namespace {

LaneSet LanesOf(const KeySpec& key, const JobMap& map) {
  const LaneSet all = (LaneSet{1} << map.num_lanes()) - 1;
  LaneSet lanes = 0;
  for (std::uint32_t block = 0; block < key.num_blocks() && lanes != all; ++block)
    lanes |= LaneSet{1} << map.LaneOf(key.id(), block);
  return lanes;
}

}  // namespace

void Transfer::Part::EndLane() const {
  if (claim == nullptr) return;
  if (std::has_single_bit(lanes) || ++std::atomic_ref(lanes_ended) == std::popcount(lanes))
    claim->Finish(absl::OkStatus());
}

void Transfer::Add(Call& call, const JobMap& map, Completion* claim) {
  Part& part = parts.emplace_back(std::move(call.key), CallMemory::Of(call),
                                  std::move(call.settings), call.compression);
  part.lanes = LanesOf(*part.key, map);
  part.summary = call.summary;
  part.claim = claim;
  if (NamesRows(op))
    part.rows = std::make_unique<RowTransfer>(*part.key, part.memory, std::popcount(part.lanes));
  lanes |= part.lanes;
}

bool Transfer::EndLane() {
  if (++lanes_ended < std::popcount(lanes)) return false;
  parts.clear();
  return true;
}

}  // namespace kvstore
