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
  for (const proto::NodeSlot& slot : map.workers())
    hosts[slot.node().host()].workers += IsLive(slot);
  for (const proto::NodeSlot& slot : map.servers())
    hosts[slot.node().host()].servers += IsLive(slot);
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
    for (const proto::NodeSlot& slot : role == Role::kWorker ? map.workers() : map.servers())
      wanted = std::max(wanted, ThreadsAmong(hosts[slot.node().host()], role, slot.node()));
  }
  return std::clamp(std::min(wanted, most), 1, kMostLanes);
}

}  // namespace kvstore
