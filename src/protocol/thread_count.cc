#include "protocol/thread_count.h"

#include <algorithm>
#include <map>
#include <string_view>

namespace kvstore {
namespace {

struct Neighbours {
  int workers = 0;
  int servers = 0;
};
using Hosts = std::map<std::string_view, Neighbours>;

Hosts CountByHost(const proto::JobMap& map) {
  Hosts hosts;
  for (const proto::Seat& seat : map.workers()) hosts[seat.node().host()].workers += IsLive(seat);
  for (const proto::Seat& seat : map.servers()) hosts[seat.node().host()].servers += IsLive(seat);
  return hosts;
}

int ThreadsAmong(Neighbours here, Role role, const proto::Node& node) {
  if (node.threads() > 0) return node.threads();
  const int alike = std::max(role == Role::kServer ? here.servers : here.workers, 1);
  const int others = role == Role::kServer ? here.workers : here.servers;
  return std::clamp(node.cores() / (others > 0 ? 2 * alike : alike), 1, kMostDefaultThreads);
}

}  // namespace

int ThreadsWanted(const proto::JobMap& map, Role role, const proto::Node& node) {
  return ThreadsAmong(CountByHost(map)[node.host()], role, node);
}

int LanesFor(const proto::JobMap& map, int most) {
  Hosts hosts = CountByHost(map);
  int wanted = 1;
  for (const Role role : {Role::kWorker, Role::kServer}) {
    for (const proto::Seat& seat : role == Role::kWorker ? map.workers() : map.servers())
      wanted = std::max(wanted, ThreadsAmong(hosts[seat.node().host()], role, seat.node()));
  }
  return std::clamp(std::min(wanted, most), 1, kMostLanes);
}

}  // namespace kvstore
