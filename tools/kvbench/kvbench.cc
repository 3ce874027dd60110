// Times steps of synchronous SGD through kvstore, and checks every value.

#include <exception>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "benchmark.h"
#include "kvstore/kvstore.h"
#include "values.h"

namespace kvbench {
namespace {

using kvstore::NDArray;

class StoreTrainer final : public Trainer {
 public:
  StoreTrainer() { store_->SetOptimizer("sgd", {{"lr", kLearningRate}}); }

  void Close() { store_->Close(); }

  int rank() const override { return store_->rank(); }
  int ranks() const override { return store_->num_workers(); }

  void Load(const Workload& workload) override {
    keys_.clear();
    weights_.clear();
    gradients_.clear();
    for (std::size_t key = 0; key < workload.shapes.size(); ++key) {
      keys_.emplace_back(workload.name + "." + std::to_string(key));
      weights_.push_back(NDArray::Empty(workload.shapes[key]));
      gradients_.push_back(NDArray::Empty(workload.shapes[key]));
      FillInitialWeights(key, weights_[key].Write<float>());
    }
    store_->Init(keys_, weights_);
  }

  std::span<float> Gradient(std::size_t key) override { return gradients_[key].Write<float>(); }
  std::span<const float> Weights(std::size_t key) override { return weights_[key].Read<float>(); }

  void Step() override {
    for (std::size_t key = 0; key < keys_.size(); ++key) {
      store_->PushPull(keys_[key], gradients_[key], weights_[key]);
    }
    store_->WaitAll();
  }

  void Barrier() override { store_->Barrier(); }

  std::vector<double> MaxOverRanks(std::vector<double> values) override {
    const NDArray array = NDArray::FromVector(values);
    store_->Allreduce(array, kvstore::ReduceOp::kMax);
    return array.ToVector<double>();
  }

 private:
  std::unique_ptr<kvstore::KVStore> store_ = kvstore::KVStore::Create("dist_sync");
  std::vector<kvstore::Key> keys_;
  std::vector<NDArray> weights_;
  std::vector<NDArray> gradients_;
};

}  // namespace
}  // namespace kvbench

int main(int argc, char** argv) {
  try {
    const std::vector<kvbench::Workload> workloads = kvbench::ParseCommandLine(
        argc, argv, "times synchronous SGD. Run it as: kvlaunch -n 2 -s 2 kvbench [flags]");
    if (kvstore::RunServiceRole()) return 0;
    kvbench::StoreTrainer trainer;
    for (const kvbench::Workload& workload : workloads) kvbench::RunBenchmark(workload, trainer);
    trainer.Close();
  } catch (const std::exception& error) {
    std::cerr << "kvbench: " << error.what() << '\n';
    return 1;
  }
}
