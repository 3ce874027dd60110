// kvbench's yardstick: the same steps as an in-place MPI allreduce of each tensor, then SGD.

#include <mpi.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

#include "benchmark.h"
#include "ndarray/for_each.h"
#include "values.h"

namespace kvbench {
namespace {

// MPI's default error handler aborts, so no call's result needs a check.
class MpiTrainer final : public Trainer {
 public:
  MpiTrainer() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void Load(const Workload& workload) override {
    weights_.clear();
    gradients_.clear();
    for (std::size_t key = 0; key < workload.shapes.size(); ++key) {
      gradients_.emplace_back(SizeOf(workload.shapes[key]));
      FillInitialWeights(key, weights_.emplace_back(SizeOf(workload.shapes[key])));
    }
  }

  std::span<float> Gradient(std::size_t key) override { return gradients_[key]; }
  std::span<const float> Weights(std::size_t key) override { return weights_[key]; }

  void Step() override {
    for (std::size_t key = 0; key < weights_.size(); ++key) {
      float* weights = weights_[key].data();
      float* sum = gradients_[key].data();
      const int size = static_cast<int>(weights_[key].size());
      MPI_Allreduce(MPI_IN_PLACE, sum, size, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      // The loop that our servers use, so that both sides get the same vector instructions.
      kvstore::ForEach(size, [=](std::int64_t i) { weights[i] -= kLearningRate * sum[i]; });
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
  std::vector<std::vector<float>> weights_;
  std::vector<std::vector<float>> gradients_;
};

}  // namespace
}  // namespace kvbench

int main(int argc, char** argv) {
  try {
    const std::vector<kvbench::Workload> workloads = kvbench::ParseCommandLine(
        argc, argv, "times allreduce and SGD. Run it as: mpirun -n 2 kvbench_mpi [flags]");
    MPI_Init(nullptr, nullptr);
    kvbench::MpiTrainer trainer;
    for (const kvbench::Workload& workload : workloads) kvbench::RunBenchmark(workload, trainer);
    MPI_Finalize();
  } catch (const std::exception& error) {
    // mpirun stops the other ranks.
    std::cerr << "kvbench_mpi: " << error.what() << '\n';
    return 1;
  }
}
