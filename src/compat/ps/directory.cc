#include "compat/ps/directory.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ps/internal/postoffice.h"

namespace kvstore::pslite {
namespace {

std::vector<int> ListNodes(int group, int workers, int servers) {
  std::vector<int> ids;
  for (int rank = 0; (group & ps::kWorkerGroup) != 0 && rank < workers; ++rank)
    ids.push_back(IdOf({Role::kWorker, rank}));
  for (int rank = 0; (group & ps::kServerGroup) != 0 && rank < servers; ++rank)
    ids.push_back(IdOf({Role::kServer, rank}));
  if ((group & ps::kScheduler) != 0) ids.push_back(ps::kScheduler);
  return ids;
}

// The servers' slots are followed by the scheduler's, and by one that is nobody's.
int CountServers(const JobMap& map) { return map.proto().servers_size() - 2; }

}  // namespace

int IdOf(NodeId node) {
  if (node.role == Role::kScheduler) return ps::kScheduler;
  return node.role == Role::kServer ? ps::Postoffice::ServerRankToID(node.rank)
                                    : ps::Postoffice::WorkerRankToID(node.rank);
}

NodeId NodeOf(int id) {
  if (id == ps::kScheduler) return {Role::kScheduler, 0};
  return {id % 2 == 0 ? Role::kServer : Role::kWorker, ps::Postoffice::IDtoRank(id)};
}

std::optional<std::vector<int>> MembersOf(int group, const Config& config) {
  if (group <= 0) return std::nullopt;
  if (group <= kEveryone) return ListNodes(group, config.num_workers, config.num_servers);
  const auto [role, rank] = NodeOf(group);
  if (rank >= (role == Role::kWorker ? config.num_workers : config.num_servers))
    return std::nullopt;
  return std::vector{group};
}

std::string NameOfNode(int id) {
  return id == ps::kScheduler ? "the scheduler" : Describe(NodeOf(id));
}

std::string NameOfNodes(const std::vector<int>& ids) {
  std::map<Role, std::set<int>> ranks;
  for (const int id : ids) ranks[NodeOf(id).role].insert(NodeOf(id).rank);
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const auto& [role, some] : ranks) {
    names.push_back(role == Role::kScheduler ? NameOfNode(ps::kScheduler)
                                             : DescribeRanks(role, {some.begin(), some.end()}));
  }
  return absl::StrJoin(names, " and ");
}

std::optional<NodeId> Culprit(int id) {
  return id == ps::kScheduler ? std::nullopt : std::optional(NodeOf(id));
}

Directory::Directory(std::shared_ptr<const JobMap> map, std::uint64_t incarnation)
    : map_(std::move(map)) {
  std::map<std::tuple<std::string, std::int64_t, std::string>, int> processes;
  for (const int id : ListNodes(kEveryone, map_->proto().workers_size(), CountServers(*map_))) {
    const proto::Node& node = At(id);
    const int process =
        processes.try_emplace({node.host(), node.pid(), node.address()}, id).first->second;
    process_of_[id] = process;
    nodes_of_[process].push_back(id);
    process_by_incarnation_[node.incarnation()] = process;
  }
  self_ = process_by_incarnation_.at(incarnation);
}

std::optional<int> Directory::FindProcess(std::uint64_t incarnation) const {
  const auto found = process_by_incarnation_.find(incarnation);
  return found == process_by_incarnation_.end() ? std::nullopt : std::optional(found->second);
}

std::string Directory::Describe(int id) const {
  return absl::StrFormat("%s (host %s, pid %d)", NameOfNode(id), At(id).host(), At(id).pid());
}

void Directory::NoteDepartures(const JobMap& newer) {
  for (const auto& [process, ids] : nodes_of_) {
    if (std::ranges::none_of(ids, [&](int id) { return IsLive(SlotOf(newer, id)); }))
      departed_.insert(process);
  }
}

const proto::NodeSlot& Directory::SlotOf(const JobMap& map, int id) {
  const auto [role, rank] = NodeOf(id);
  if (role == Role::kWorker) return map.worker(rank);
  return map.server(role == Role::kServer ? rank : CountServers(map));
}

}  // namespace kvstore::pslite
