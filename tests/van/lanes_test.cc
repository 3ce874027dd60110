// Vans for several lanes of one node, which share its address.

#include "gmock/gmock.h"
#include "van/catalog.h"
#include "van/station.h"

namespace kvstore {
namespace {

// A dialler of each lane sends its number. Returns what each listener has got.
std::vector<std::vector<std::string>> SendInEachLane(std::vector<Station>& listeners,
                                                     std::vector<Station>& dialers,
                                                     const std::string& address) {
  std::vector<Station*> all;
  for (std::size_t lane = 0; lane < listeners.size(); ++lane) {
    Station& dialer = dialers[lane];
    dialer->Send(dialer->Connect(address), {std::to_string(lane), Pattern(kMiB, lane)});
    all.insert(all.end(), {&dialer, &listeners[lane]});
  }
  EXPECT_TRUE(RunUntil(all, [&] {
    return std::ranges::none_of(listeners,
                                [](const Station& each) { return each.received.empty(); });
  }));
  std::vector<std::vector<std::string>> headers;
  for (std::size_t lane = 0; lane < listeners.size(); ++lane) {
    headers.push_back(listeners[lane].Headers());
    EXPECT_TRUE(HasPattern(listeners[lane].received.at(0).message.body, kMiB, lane));
  }
  return headers;
}

const std::vector<std::vector<std::string>> kEachItsOwn = {{"0"}, {"1"}, {"2"}};

TEST(VanLanes, TcpConnectionsReachTheirOwnLaneThroughOnePort) {
  std::vector<Station> listeners;
  std::vector<Station> dialers;
  const std::string address = listeners.emplace_back(MakeTcpVan())->Listen(kAnyPort);
  dialers.emplace_back(MakeTcpVan());
  for (const int lane : {1, 2}) {
    listeners.emplace_back(listeners.front()->MakeLane(lane));
    dialers.emplace_back(dialers.front()->MakeLane(lane));
  }
  EXPECT_EQ(SendInEachLane(listeners, dialers, address), kEachItsOwn);

  Station stray(dialers.front()->MakeLane(3));
  const Van::Connection connection = stray->Connect(address);
  stray->Send(connection, {"3"});
  EXPECT_TRUE(
      RunUntil({&stray, &listeners.front()}, [&] { return stray.lost.contains(connection); }));

  // The port stays open for as long as any lane has it.
  listeners.front().van.reset();
  dialers[2]->Send(dialers[2]->Connect(address), {"again"});
  EXPECT_TRUE(
      RunUntil({&dialers[2], &listeners[2]}, [&] { return listeners[2].received.size() == 2; }));
}

TEST(VanLanes, SharedMemoryConnectionsReachTheirOwnLaneByOneName) {
  std::vector<Station> listeners;
  std::vector<Station> dialers;
  std::string name;
  for (const int lane : {0, 1, 2}) {
    name = listeners.emplace_back(MakeLendingShmVan(nullptr, lane))->Listen(name);
    dialers.emplace_back(MakeLendingShmVan(nullptr, lane));
  }
  EXPECT_EQ(SendInEachLane(listeners, dialers, name), kEachItsOwn);
}

}  // namespace
}  // namespace kvstore
