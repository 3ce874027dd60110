#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kvstore/export.h"
#include "ps/base.h"
#include "ps/internal/customer.h"
#include "ps/internal/env.h"
#include "ps/internal/van.h"
#include "ps/range.h"

namespace ps {

// This process's view of the job. Thread-safe, and the references that it returns stay valid.
class KVSTORE_API Postoffice {
 public:
  using Callback = std::function<void()>;

  static Postoffice* Get();

  // See ps.h. `argv0` is unused: a program that wants glog initialised does so itself.
  void Start(int customer_id, const char* argv0, bool do_barrier);
  void Finalize(int customer_id, bool do_barrier = true);
  void RegisterExitCallback(const Callback& callback);

  // Waits for every node of `group`, and for each customer that a worker has started.
  void Barrier(int customer_id, int group);
  void Barrier(int group) { Barrier(0, group); }

  // These need only the DMLC_* variables, and work before Start.
  int num_workers() const;
  int num_servers() const;
  bool is_worker() const;
  bool is_server() const;
  bool is_scheduler() const;
  int verbose() const;
  const std::vector<int>& GetNodeIDs(int node_or_group) const;
  // The ranges are by rank. Keys beyond the last range belong to no server.
  const std::vector<Range>& GetServerKeyRanges() const { return DivideKeys(kMaxKey); }

  // These need Start.
  int my_rank() const { return IDtoRank(van()->my_node().id); }
  Van* van() const;

  // A death fails the job, so no node is ever a replacement, and the list is empty until the call
  // throws.
  bool is_recovery() const { return false; }
  std::vector<int> GetDeadNodes(int seconds = 60) const;

  static int ServerRankToID(int rank) { return 8 + 2 * rank; }
  static int WorkerRankToID(int rank) { return 9 + 2 * rank; }
  static int IDtoRank(int id) { return id < 8 ? 0 : (id - 8) / 2; }

 private:
  Postoffice() = default;

  const std::vector<Range>& DivideKeys(std::uint64_t max_key) const;
};

}  // namespace ps

#define PS_VLOG(level) LOG_IF(INFO, (level) <= ::ps::Postoffice::Get()->verbose())
