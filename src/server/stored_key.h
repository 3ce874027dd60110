#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/patience.h"
#include "protocol/key_spec.h"
#include "protocol/placement.h"
#include "server/round.h"
#include "updater/parameter.h"

namespace kvstore {

struct Block {
  std::uint32_t index = 0;
  // Empty until rank 0's value has come.
  std::optional<Parameter> parameter;

  // Synchronous stores: the round that is open or next, and how many have closed in all.
  std::uint32_t epoch = 0;
  std::uint64_t round = 0;
  std::uint64_t rounds_closed = 0;
  std::optional<Round> open;

  // Asynchronous stores: the newest settings. Of two with one stamp, the lower rank's is newer.
  std::shared_ptr<const BoundSettings> settings;
  std::pair<std::uint64_t, int> stamp_and_negated_rank;
};

// A key, and those of its blocks that one server holds.
struct StoredKey {
  StoredKey(KeySpec key_spec, const ShardMap& map, int server) : spec(std::move(key_spec)) {
    for (std::uint32_t index = 0; index < spec.num_blocks(); ++index) {
      if (map.ServerOf(spec.id(), index) == server) blocks.push_back({.index = index});
    }
    unfilled = blocks.size();
  }

  // Null if another server holds it.
  Block* Find(std::uint32_t index) {
    const auto found = std::partition_point(
        blocks.begin(), blocks.end(), [&](const Block& block) { return block.index < index; });
    return found != blocks.end() && found->index == index ? &*found : nullptr;
  }

  KeySpec spec;
  std::vector<Block> blocks;
  std::size_t unfilled = 0;
  std::size_t open_rounds = 0;
  // Since the last contribution to any block.
  Patience patience;
};

}  // namespace kvstore
