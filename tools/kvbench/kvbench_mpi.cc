// kvbench's yardstick: the same steps as an in-place MPI allreduce of each tensor, then SGD.

#include <mpi.h>

#include <span>
#include <vector>

#include "benchmark.h"
#include "exit_status.h"
#include "plain_trainer.h"

namespace kvbench {
namespace {

// MPI's default error handler aborts, so no call's result needs a check.
class MpiTrainer final : public PlainTrainer {
 public:
  MpiTrainer() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void Step() override {
    for (std::size_t key = 0; key < keys(); ++key) {
      const std::span<float> sum = Gradient(key);
      MPI_Allreduce(MPI_IN_PLACE, sum.data(), static_cast<int>(sum.size()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
      Descend(key);
    }
  }

  void Barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  std::vector<double> MaxOverRanks(std::vector<double> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX,
                  MPI_COMM_WORLD);
    return values;
  }

 private:
  int rank_ = 0;
  int ranks_ = 0;
};

}  // namespace
}  // namespace kvbench

int main(int argc, char** argv) {
  // If this rank fails, mpirun stops the others.
  return kvbench::ExitStatusOf("kvbench_mpi", [&] {
    const std::vector<kvbench::Workload> workloads = kvbench::ParseCommandLine(
        argc, argv, "times allreduce and SGD. Run it as: mpirun -n 2 kvbench_mpi [flags]");
    MPI_Init(nullptr, nullptr);
    kvbench::MpiTrainer trainer;
    for (const kvbench::Workload& workload : workloads) kvbench::RunBenchmark(workload, trainer);
    MPI_Finalize();
  });
}
