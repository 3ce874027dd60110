#include "scheduler/layout.h"

#include "protocol/helpers.h"

namespace kvstore {
namespace {

using testing::AllOf;
using testing::Each;
using testing::Ge;
using testing::IsEmpty;
using testing::Le;

// For each live server.
std::vector<std::ptrdiff_t> Shares(const proto::JobMap& map,
                                   const google::protobuf::RepeatedField<int>& holders) {
  std::vector<std::ptrdiff_t> shares;
  for (const ServerId server : LiveServers(map))
    shares.push_back(std::ranges::count(holders, server));
  return shares;
}

// Returns how many copies had to be made. No shard may have fewer copies on the way than before.
int MoveToGoal(proto::JobMap& map) {
  std::ptrdiff_t copied = 0;
  for (int steps = 0, fewest = FewestCopies(map); MoveShards(map); ++steps) {
    EXPECT_TRUE(JobMap::FromProto(map).ok());
    EXPECT_GE(FewestCopies(map), fewest);
    copied += map.joining_size() - std::ranges::count(map.joining(), kNoServer);
    if (steps == 3) return -1;
  }
  return static_cast<int>(copied);
}

Promotion Kill(proto::JobMap& map, ServerId server, const std::set<ServerId>& settled = {}) {
  map.mutable_servers(server)->set_state(proto::NodeSlot::DEAD);
  return DropServers(map, {server}, settled);
}

TEST(Layout, LoadIsEvenForOneLargeKeyAndForManySmallOnes) {
  for (const int servers : {2, 3, 7}) {
    const auto map = Parsed(MapOf(1, servers));
    std::vector<int> of_large(servers), backups(servers), of_small(servers);
    for (int i = 0; i < 1000 * servers; ++i) {
      ++of_large[map->PrimaryOf(KeyIdOf("w"), i)];
      ++backups[map->CopiesOf(KeyIdOf("w"), i).backup];
      ++of_small[map->PrimaryOf(KeyIdOf(std::to_string(i)), 0)];
    }
    EXPECT_THAT(of_large, Each(AllOf(Ge(997), Le(1003))));
    EXPECT_THAT(backups, Each(AllOf(Ge(990), Le(1010))));
    EXPECT_THAT(of_small, Each(AllOf(Ge(900), Le(1100))));
  }
}

TEST(Layout, AWholeHostMayDie) {
  proto::JobMap map = MapOf(1, 0, 0);
  for (int rank = 0; rank < 6; ++rank) AddServer(map, rank, rank < 3 ? "a" : "b");
  DealShards(map, 4096, 6);
  EXPECT_THAT(Shares(map, map.backup()), Each(AllOf(Ge(600), Le(770))));
  EXPECT_THAT(DropServers(map, {0, 1, 2}, {}).lost, IsEmpty());
}

TEST(Layout, OnlyADeadServersCopiesAreMadeAgainAndItsReplacementGetsThemBack) {
  proto::JobMap map = MapOf(1, 8);
  const proto::JobMap before = map;
  EXPECT_EQ(Kill(map, 3).promoted, 512);
  EXPECT_NEAR(MoveToGoal(map), 1024, 8);
  EXPECT_EQ(FewestCopies(map), 2);
  EXPECT_THAT(Shares(map, map.primary()), Each(AllOf(Ge(580), Le(590))));
  EXPECT_THAT(Shares(map, map.backup()), Each(AllOf(Ge(540), Le(630))));

  const ServerId replacement = AddServer(map, 3);
  EXPECT_NEAR(MoveToGoal(map), 1024, 8);
  for (int shard = 0; shard < 4096; ++shard) {
    ASSERT_EQ(map.primary(shard), before.primary(shard) == 3 ? replacement : before.primary(shard));
  }
}

TEST(Layout, ANewServerTakesItsShareAndGivesItBack) {
  for (const int replicas : {1, 2}) {
    proto::JobMap map = MapOf(1, 3, 4096, replicas);
    const std::string before = map.SerializeAsString();
    const ServerId added = AddServer(map, 3);
    EXPECT_NEAR(MoveToGoal(map), 1024 * replicas, 100);
    EXPECT_THAT(Shares(map, map.primary()), Each(AllOf(Ge(950), Le(1100))));
    map.mutable_servers(added)->set_state(proto::NodeSlot::DRAINING);
    EXPECT_NEAR(MoveToGoal(map), 1024 * replicas, 100);
    EXPECT_FALSE(HoldsShards(map, added));
    map.mutable_servers()->RemoveLast();
    EXPECT_TRUE(map.SerializeAsString() == before);
  }
}

TEST(Layout, AJoiningCopyIsPromotedOnlyIfItsPrimarySaidThatItIsFull) {
  proto::JobMap map = MapOf(1, 2, 4);
  Kill(map, 1);
  const ServerId replacement = AddServer(map, 1);
  MoveShards(map);
  proto::JobMap unsettled = map;
  EXPECT_EQ(Kill(unsettled, 0, {replacement}).lost.size(), 4);
  EXPECT_THAT(Kill(map, 0, {0}).lost, IsEmpty());
  EXPECT_THAT(map.primary(), Each(replacement));
}

}  // namespace
}  // namespace kvstore
