#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/config.h"

// Derives a process's role and rank from a cluster manager's variables, for jobs that start without
// DMLC_ROLE. config.cc calls it while it reads the configuration, on the thread that asked.
namespace kvstore {

// One of the tasks that srun, mpirun or an array job has started, all with the same variables.
struct AllocatedTask {
  // The name of the variable that `index` came from.
  std::string source;
  int index = 0;
  std::optional<int> count;
};

struct TaskRole {
  Role role = Role::kWorker;
  int rank = 0;
};

// Returns nothing if no known cluster manager has set its variables.
std::optional<AllocatedTask> FindAllocatedTask();

// The first task is the scheduler, unless the count leaves no room for one. Then come the servers,
// and then the workers.
absl::StatusOr<TaskRole> RoleOfTask(const AllocatedTask& task, int num_servers, int num_workers);

// Returns TonY's TASK_INDEX, if its JOB_NAME is this role.
std::optional<int> FindTonyRank(Role role);

}  // namespace kvstore
