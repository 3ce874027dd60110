#include "base/cluster_env.h"

#include <array>
#include <cstdlib>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace kvstore {
namespace {

struct Manager {
  const char* index;
  const char* count;
  int first = 0;
};

// The innermost manager comes first: mpirun runs inside Slurm and Grid Engine jobs, and in pods.
constexpr std::array kManagers = {
    Manager{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    Manager{"PMI_RANK", "PMI_SIZE"},
    Manager{"SLURM_PROCID", "SLURM_NTASKS"},
    Manager{"SGE_TASK_ID", "SGE_TASK_LAST", 1},
    Manager{"JOB_COMPLETION_INDEX", nullptr},
};

// Grid Engine sets its variables to "undefined" in a job that is no array.
std::optional<int> NumberIn(const char* name) {
  const char* text = name != nullptr ? std::getenv(name) : nullptr;
  int number = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &number) || number < 0) return std::nullopt;
  return number;
}

}  // namespace

std::optional<AllocatedTask> FindAllocatedTask() {
  for (const Manager& manager : kManagers) {
    const std::optional<int> index = NumberIn(manager.index);
    if (!index || *index < manager.first) continue;
    return AllocatedTask{manager.index, *index - manager.first, NumberIn(manager.count)};
  }
  return std::nullopt;
}

absl::StatusOr<TaskRole> RoleOfTask(const AllocatedTask& task, int num_servers, int num_workers) {
  const int nodes = num_servers + num_workers;
  const int count = task.count.value_or(nodes + 1);
  if ((count != nodes && count != nodes + 1) || task.index >= count) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "DMLC_ROLE is not set, and %s gives this process no role: it is task %d of %s, for %d "
        "server(s) and %d worker(s). Start %d tasks, or %d if the scheduler runs elsewhere; or set "
        "DMLC_ROLE.",
        task.source, task.index + 1, task.count ? std::to_string(count) : "its job", num_servers,
        num_workers, nodes + 1, nodes));
  }
  const int place = task.index - (count - nodes);
  if (place < 0) return TaskRole{Role::kScheduler};
  return place < num_servers ? TaskRole{Role::kServer, place}
                             : TaskRole{Role::kWorker, place - num_servers};
}

std::optional<int> FindTonyRank(Role role) {
  const char* job = std::getenv("JOB_NAME");
  if (job == nullptr || std::string_view(job) != NameOf(role)) return std::nullopt;
  return NumberIn("TASK_INDEX");
}

}  // namespace kvstore
