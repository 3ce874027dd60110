#include "protocol/memory_budget.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "base/memory_limits.h"

namespace kvstore {
namespace {

// More than any machine has, and far from overflowing in a sum.
constexpr std::int64_t kNoLimit = std::int64_t{1} << 50;
constexpr std::int64_t kReservePerPeer = std::int64_t{8} << 20;

// A dead server's part is kept for its replacement, so that the survivors do not grow into it.
int CountSharers(const proto::JobMap& map, std::uint64_t group) {
  std::set<int> ranks_seen;
  int sharers = 0;
  for (auto seat = map.servers().rbegin(); seat != map.servers().rend(); ++seat) {
    if (!ranks_seen.insert(seat->rank()).second || seat->state() == proto::Seat::LEFT) continue;
    const auto& limits = seat->node().memory();
    sharers += std::ranges::count(limits, group, &proto::MemoryLimit::group) > 0 ? 1 : 0;
  }
  return std::max(sharers, 1);
}

}  // namespace

MemoryBudget MemoryBudget::Of(const proto::JobMap& map, const proto::MemoryLimit& limit) {
  const auto clamped = [](std::uint64_t bytes) {
    return static_cast<std::int64_t>(std::min<std::uint64_t>(bytes, kNoLimit));
  };
  MemoryBudget budget{limit.name(), limit.group() != 0 ? CountSharers(map, limit.group()) : 1};
  budget.limit = clamped(limit.bytes()) / budget.sharers;
  const std::int64_t peers = std::int64_t{map.workers_size()} + map.founding_servers();
  budget.reserve = std::clamp(kReservePerPeer * peers, budget.limit / 16, budget.limit / 4);
  budget.capacity = budget.limit - budget.reserve - clamped(limit.baseline());
  return budget;
}

MemoryBudget MemoryBudget::Of(const proto::JobMap& map, const proto::Node& server) {
  MemoryBudget least{.name = "none", .limit = kNoLimit, .capacity = kNoLimit};
  for (const proto::MemoryLimit& limit : server.memory()) {
    if (MemoryBudget budget = Of(map, limit); budget.capacity < least.capacity)
      least = std::move(budget);
  }
  return least;
}

std::string MemoryBudget::Describe() const {
  return absl::StrFormat("its limit of %s (%s%s) leaves %s for keys and tables",
                         FormatMebibytes(limit), name,
                         sharers > 1 ? absl::StrFormat(", shared by %d servers", sharers) : "",
                         FormatMebibytes(std::max<std::int64_t>(capacity, 0)));
}

}  // namespace kvstore
