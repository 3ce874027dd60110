#include "scheduler/layout.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/container/inlined_vector.h"

namespace kvstore {
namespace {

using Holders = absl::InlinedVector<ServerId, 3>;

void SetCopies(proto::JobMap& map, int shard, Copies copies) {
  map.set_primary(shard, copies.primary);
  map.set_backup(shard, copies.backup);
  map.set_joining(shard, copies.joining);
}

// SplitMix64's finaliser.
std::uint64_t Score(int shard, int rank) {
  std::uint64_t x = (static_cast<std::uint64_t>(shard) << 32) + rank + 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Each shard scores the ranks and goes to the best two, so a server that comes or goes moves only
// its own share. Among the declared ranks, the best two scores are dealt out in turn, which makes
// the usual job exactly even.
class Goal {
 public:
  explicit Goal(const proto::JobMap& map) : map_(map), scores_(map.founding_servers()) {
    for (const ServerId server : LiveServers(map)) {
      if (map.servers(server).state() == proto::Seat::PRESENT) candidates_.push_back(server);
    }
  }

  Copies For(int shard) {
    ScoreDeclared(shard);
    const ServerId primary = Best(shard, [](ServerId) { return true; });
    if (map_.replicas() == 1) return {primary};
    const ServerId elsewhere =
        Best(shard, [&](ServerId server) { return HostOf(server) != HostOf(primary); });
    if (elsewhere != kNoServer) return {primary, elsewhere};
    return {primary, Best(shard, [&](ServerId server) { return server != primary; })};
  }

 private:
  void ScoreDeclared(int shard) {
    const auto count = static_cast<int>(scores_.size());
    for (int rank = 0; rank < count; ++rank) scores_[rank] = Score(shard, rank);
    if (count == 1) return;
    const int first = shard % count;
    const int second = (first + 1 + shard / count % (count - 1)) % count;
    std::swap(scores_[first], *std::ranges::max_element(scores_));
    const std::uint64_t best = std::exchange(scores_[first], 0);
    std::swap(scores_[second], *std::ranges::max_element(scores_));
    scores_[first] = best;
  }

  template <typename Eligible>
  ServerId Best(int shard, const Eligible& eligible) const {
    std::pair<std::uint64_t, ServerId> best(0, kNoServer);
    for (const ServerId server : candidates_) {
      const int rank = map_.servers(server).rank();
      const std::uint64_t score = rank < std::ssize(scores_) ? scores_[rank] : Score(shard, rank);
      if (score >= best.first && eligible(server)) best = {score, server};
    }
    return best.second;
  }

  const std::string& HostOf(ServerId server) const { return map_.servers(server).node().host(); }

  const proto::JobMap& map_;
  std::vector<ServerId> candidates_;
  std::vector<std::uint64_t> scores_;
};

// All of `now` are whole. A copy that is not wanted stays until the wanted one has replaced it.
Copies StepToward(Copies now, Copies goal) {
  Copies next{.primary = now.Has(goal.primary) ? goal.primary : now.primary};
  if (goal.backup != kNoServer) {
    for (const ServerId server : {goal.backup, now.backup, now.primary, now.joining}) {
      if (server == kNoServer || server == next.primary || !now.Has(server)) continue;
      next.backup = server;
      break;
    }
  } else if (next.primary != goal.primary) {
    next.backup = now.backup;
  }
  if (!next.Has(goal.primary)) {
    next.joining = goal.primary;
  } else if (!next.Has(goal.backup)) {
    next.joining = goal.backup;
  }
  return next;
}

}  // namespace

void DealShards(proto::JobMap& map, int num_shards, int declared_servers) {
  for (auto* servers : {map.mutable_primary(), map.mutable_backup(), map.mutable_joining()}) {
    servers->Resize(num_shards, kNoServer);
  }
  map.set_founding_servers(declared_servers);
  Goal goal(map);
  for (int shard = 0; shard < num_shards; ++shard) SetCopies(map, shard, goal.For(shard));
}

bool MoveShards(proto::JobMap& map) {
  Goal goal(map);
  bool changed = false;
  for (int shard = 0; shard < map.primary_size(); ++shard) {
    const Copies now = CopiesOf(map, shard);
    const Copies next = StepToward(now, goal.For(shard));
    changed |= next != now;
    SetCopies(map, shard, next);
  }
  return changed;
}

Promotion DropServers(proto::JobMap& map, const std::set<ServerId>& dead,
                      const std::set<ServerId>& settled) {
  const auto lives = [&](ServerId server) { return server != kNoServer && !dead.contains(server); };
  Promotion promotion;
  for (int shard = 0; shard < map.primary_size(); ++shard) {
    const Copies now = CopiesOf(map, shard);
    Holders whole;
    for (const ServerId server : {now.primary, now.backup}) {
      if (lives(server)) whole.push_back(server);
    }
    ServerId joining = lives(now.joining) ? now.joining : kNoServer;
    if (joining != kNoServer && settled.contains(now.primary) &&
        std::ssize(whole) < map.replicas()) {
      whole.push_back(std::exchange(joining, kNoServer));
    }
    if (whole.empty()) promotion.lost.push_back(shard);
    whole.resize(2, kNoServer);
    if (whole[0] != now.primary) ++promotion.promoted;
    SetCopies(map, shard, {whole[0], whole[1], joining});
  }
  return promotion;
}

bool HoldsShards(const proto::JobMap& map, ServerId server) {
  for (int shard = 0; shard < map.primary_size(); ++shard) {
    if (CopiesOf(map, shard).Has(server)) return true;
  }
  return false;
}

int FewestCopies(const proto::JobMap& map) {
  return std::ranges::count(map.backup(), kNoServer) > 0 ? 1 : 2;
}

}  // namespace kvstore
