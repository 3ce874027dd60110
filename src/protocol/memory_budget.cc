#include "protocol/memory_budget.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/strings/str_format.h"
#include "base/memory.h"
#include "base/memory_limits.h"
#include "ndarray/element.h"

namespace kvstore {
namespace {

constexpr std::int64_t kReservePerPeer = std::int64_t{8} << 20;
// A partition's memory comes in huge pages from about half that size on.
constexpr std::int64_t kHugePage = std::int64_t{2} << 20;

// A block's counters, and its share of the containers and reference counts around it.
std::int64_t BlockOverhead(const JobMap& map) { return 1024 + 8 * map.proto().workers_size(); }

std::int64_t FootprintOf(std::size_t bytes) {
  return static_cast<std::int64_t>(BufferPool::FootprintOf(bytes));
}

// A dead server's part is kept for its replacement, so that the survivors do not grow into it.
int CountSharers(const proto::JobMap& map, std::uint64_t group) {
  std::set<int> ranks_seen;
  int sharers = 0;
  for (const proto::NodeSlot& slot : std::views::reverse(map.servers())) {
    if (!ranks_seen.insert(slot.rank()).second || slot.state() == proto::NodeSlot::LEFT) continue;
    const auto& limits = slot.node().memory();
    sharers += std::ranges::count(limits, group, &proto::MemoryLimit::group) > 0 ? 1 : 0;
  }
  return std::max(sharers, 1);
}

}  // namespace

MemoryBudget MemoryBudget::Of(const proto::JobMap& map, const proto::MemoryLimit& limit) {
  MemoryBudget budget{limit.name(), limit.group() != 0 ? CountSharers(map, limit.group()) : 1};
  budget.limit = BytesFromWire(limit.bytes()) / budget.sharers;
  const std::int64_t peers = std::int64_t{map.workers_size()} + map.initial_servers();
  budget.reserve = std::clamp(kReservePerPeer * peers, budget.limit / 16, budget.limit / 4);
  budget.capacity = budget.limit - budget.reserve - BytesFromWire(limit.baseline());
  return budget;
}

MemoryBudget MemoryBudget::Of(const proto::JobMap& map, const proto::Node& server) {
  MemoryBudget least{.name = "none", .limit = kNoMemoryLimit, .capacity = kNoMemoryLimit};
  for (const proto::MemoryLimit& limit : server.memory()) {
    if (MemoryBudget budget = Of(map, limit); budget.capacity < least.capacity)
      least = std::move(budget);
  }
  return least;
}

std::int64_t DenseCharge(const JobMap& map, const KeySpec& key, std::uint32_t block, int states) {
  return BlockOverhead(map) + FootprintOf(key.ByteCount(block)) +
         states * FootprintOf(key.ElementCount(block) * SizeOf(ComputeDType(key.dtype())));
}

std::int64_t WaitingCharge(const JobMap& map, const KeySpec& key, std::uint32_t block) {
  if (key.table() != nullptr || !(map.synchronous() || IsScratch(key.id()))) return 0;
  return (map.proto().workers_size() - 1) * FootprintOf(key.ByteCount(block));
}

std::int64_t WorkingCharge(const KeySpec& key) {
  return key.ByteCount(0) > KeySpec::kBlockBytes ? 2 * FootprintOf(key.ByteCount(0)) : 0;
}

std::int64_t PartitionCharge(const JobMap& map, std::int64_t bytes) {
  return BlockOverhead(map) + bytes + std::clamp<std::int64_t>(2 * bytes - kHugePage, 0, kHugePage);
}

std::int64_t PartitionBytesWithin(const JobMap& map, std::int64_t charge) {
  charge -= BlockOverhead(map);
  return charge - std::clamp<std::int64_t>((2 * charge - kHugePage + 2) / 3, 0, kHugePage);
}

std::string MemoryBudget::DescribeNearlyFull(std::int64_t room) const {
  return absl::StrFormat(
      "is nearly out of memory: %s, and %s of that is free. Tables that fill it refuse new ids, or "
      "evict if they are set to. Add servers",
      Describe(), FormatMebibytes(std::max<std::int64_t>(room, 0)));
}

std::string MemoryBudget::Describe() const {
  return absl::StrFormat("its limit of %s (%s%s) leaves %s for keys and tables",
                         FormatMebibytes(limit), name,
                         sharers > 1 ? absl::StrFormat(", shared by %d servers", sharers) : "",
                         FormatMebibytes(std::max<std::int64_t>(capacity, 0)));
}

}  // namespace kvstore
