#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "protocol/job_map.h"
#include "ps/base.h"

namespace kvstore::pslite {

// The store types in a node's hello and in the map. They differ because a store's scheduler would
// copy the first into its map, and a node must be able to tell that scheduler from a PsCoordinator.
inline constexpr const char* kNodeType = "ps-lite";
inline constexpr const char* kJobType = "ps-lite job";

inline constexpr int kEveryone = ps::kScheduler + ps::kServerGroup + ps::kWorkerGroup;

// A plain `int id` is one of ps-lite's node ids.
int IdOf(NodeId node);
NodeId NodeOf(int id);
// The ids in a group, or of a single node. Nothing if the job has no such thing.
std::optional<std::vector<int>> MembersOf(int group, const Config& config);
// "the scheduler", "worker 1".
std::string NameOfNode(int id);
// "the scheduler, server 1 and workers 0-3".
std::string NameOfNodes(const std::vector<int>& ids);
// The node to blame for a failure. The scheduler has no rank, so it is never named.
std::optional<NodeId> Culprit(int id);

// Which process plays each node. A worker process has a node for each customer that it has started,
// and goes by the lowest of their ids. Session makes this when the job starts, and shares it.
class Directory {
 public:
  // `map` is a PsCoordinator's, and `incarnation` is of one of this process's nodes.
  Directory(std::shared_ptr<const JobMap> map, std::uint64_t incarnation);

  // Any thread may call these.
  std::uint64_t job_id() const { return map_->proto().job_id(); }
  int self() const { return self_; }
  bool Has(int id) const { return process_of_.contains(id); }
  int ProcessOf(int id) const { return process_of_.at(id); }
  const std::vector<int>& NodesOf(int process) const { return nodes_of_.at(process); }
  std::optional<int> FindProcess(std::uint64_t incarnation) const;
  const proto::Node& At(int id) const { return SlotOf(*map_, id).node(); }
  // "server 1 (host a, pid 7)".
  std::string Describe(int id) const;

  // Only the links' thread may call these.
  void NoteDepartures(const JobMap& newer);
  // A process that has left delivered all that it sent before it did.
  bool HasLeft(int process) const { return departed_.contains(process); }

 private:
  static const proto::NodeSlot& SlotOf(const JobMap& map, int id);

  const std::shared_ptr<const JobMap> map_;
  std::map<int, int> process_of_;
  std::map<int, std::vector<int>> nodes_of_;
  std::map<std::uint64_t, int> process_by_incarnation_;
  int self_ = 0;
  std::set<int> departed_;
};

}  // namespace kvstore::pslite
