// How many lanes a job gets, what each has, and what the scheduler hears of them.

#include "node/lane_reports.h"
#include "protocol/helpers.h"
#include "protocol/thread_count.h"

namespace kvstore {
namespace {

proto::JobMap OnOneHost(int workers, int servers, int cores) {
  proto::JobMap map = MapOf(workers, servers);
  for (auto* slots : {map.mutable_workers(), map.mutable_servers()}) {
    for (proto::NodeSlot& slot : *slots) {
      slot.mutable_node()->set_host("h");
      slot.mutable_node()->set_cores(cores);
    }
  }
  return map;
}

// Of the first worker, and of the first server.
std::pair<int, int> ThreadsIn(const proto::JobMap& map) {
  return {ThreadsWanted(map, Role::kWorker, map.workers(0).node()),
          ThreadsWanted(map, Role::kServer, map.servers(0).node())};
}

TEST(ThreadCount, WorkersAndServersEachGetHalfOfTheirHost) {
  EXPECT_EQ(ThreadsIn(OnOneHost(2, 2, 2)), std::pair(1, 1));
  EXPECT_EQ(ThreadsIn(OnOneHost(4, 4, 16)), std::pair(2, 2));
  EXPECT_EQ(ThreadsIn(OnOneHost(4, 1, 16)), std::pair(2, 8));
  EXPECT_EQ(ThreadsIn(OnOneHost(1, 2, 256)), std::pair(8, 8));
  proto::JobMap apart = OnOneHost(3, 2, 6);
  apart.mutable_servers(0)->mutable_node()->set_host("another");
  EXPECT_EQ(ThreadsIn(apart), std::pair(1, 6));
}

TEST(ThreadCount, TheJobHasALaneForEachThreadOfItsWidestNodeWithinTheLimits) {
  proto::JobMap map = OnOneHost(4, 1, 16);
  EXPECT_EQ(LanesFor(map, kMostLanes), 8);
  EXPECT_EQ(LanesFor(map, 3), 3);
  map.mutable_workers(2)->mutable_node()->set_threads(11);
  EXPECT_EQ(LanesFor(map, kMostLanes), 11);
  map.mutable_workers(2)->mutable_node()->set_threads(256);
  EXPECT_EQ(LanesFor(map, 1000), kMostLanes);
}

TEST(Lanes, ConsecutiveBlocksLoadEveryLaneOfEveryServerAlike) {
  for (const int servers : {1, 2, 3, 4}) {
    proto::JobMap slots = MapOf(1, servers);
    slots.set_lanes(4);
    const auto map = Parsed(slots);
    std::map<std::pair<ServerId, int>, int> blocks;
    for (int block = 0; block < 5 * 4 * servers; ++block)
      ++blocks[{map->PrimaryOf(1001, block), map->LaneOf(1001, block)}];
    EXPECT_EQ(blocks.size(), 4 * servers);
    EXPECT_THAT(blocks, testing::Each(testing::Pair(testing::_, 5)));
  }
}

proto::Heartbeat MapAckAt(std::uint64_t adopted, bool settled) {
  proto::Heartbeat map_ack;
  map_ack.mutable_adopted()->set_number(adopted);
  if (settled) map_ack.mutable_settled()->set_number(adopted);
  return map_ack;
}

TEST(Lanes, AServerHasSettledOnlyWhenAllHaveUnderOneMap) {
  const auto merged = [](const std::vector<proto::Heartbeat>& lanes) {
    const proto::Heartbeat node = MergeMapAcks(lanes);
    return std::pair<int, int>(node.adopted().number(), node.settled().number());
  };
  EXPECT_EQ(merged({MapAckAt(5, true), MapAckAt(5, true)}), std::pair(5, 5));
  EXPECT_EQ(merged({MapAckAt(5, true), MapAckAt(5, false), MapAckAt(5, true)}), std::pair(5, 0));
  EXPECT_EQ(merged({MapAckAt(5, false), MapAckAt(5, true)}), std::pair(5, 0));
  EXPECT_EQ(merged({MapAckAt(6, true), MapAckAt(5, true)}), std::pair(5, 0));
}

TEST(Lanes, OneThatIsHeldUpShowsInItsServersVitals) {
  std::vector<proto::NodeStats> lanes(2);
  for (const int lane : {0, 1}) {
    lanes[lane].set_noted_us(lane == 0 ? 900 : 100);
    lanes[lane].set_keys(3 + lane);
    lanes[lane].set_rounds(7 + lane);
  }
  lanes[1].mutable_stalls()->mutable_wait()->set_what("key 'w'");
  const proto::NodeStats server = MergeStats(lanes, Role::kServer);
  EXPECT_EQ(server.noted_us(), 100);
  EXPECT_EQ(server.keys(), 7);
  EXPECT_EQ(server.rounds(), 8);
  EXPECT_EQ(server.stalls().wait().what(), "key 'w'");
  EXPECT_EQ(MergeStats(lanes, Role::kWorker).noted_us(), 900);
}

}  // namespace
}  // namespace kvstore
