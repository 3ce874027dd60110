#include "store_trainer.h"

#include <string>
#include <utility>

#include "values.h"

namespace kvbench {

using kvstore::DType;
using kvstore::NDArray;

StoreTrainer::StoreTrainer(kvstore::KVStore& store, const StepOptions& options)
    : store_(store), options_(options) {
  store_.SetOptimizer("sgd", {{"lr", kLearningRate}});
}

Precision StoreTrainer::precision() const {
  return options_.dtype == DType::kFloat32 ? Precision::kSingle : Precision::kHalf;
}

bool StoreTrainer::mirrored() const {
  return options_.device.is_gpu() || options_.dtype != DType::kFloat32;
}

void StoreTrainer::Add(const Shape& shape, Tensors& tensors) {
  NDArray array = options_.store_arrays ? store_.Allocate(shape, options_.dtype)
                                        : NDArray::Empty(shape, options_.dtype, options_.device);
  array.Fill(0);
  tensors.plain.push_back(mirrored() ? NDArray::Zeros(shape) : array);
  tensors.transferred.push_back(std::move(array));
}

void StoreTrainer::Upload(std::size_t key, Tensors& tensors) const {
  if (!mirrored()) return;
  const NDArray& plain = tensors.plain[key];
  tensors.transferred[key].CopyFrom(options_.dtype == plain.dtype() ? plain
                                                                    : plain.AsType(options_.dtype));
}

void StoreTrainer::Load(const Workload& workload) {
  keys_.clear();
  weights_ = gradients_ = {};
  std::string suffix = options_.device.is_gpu() ? ".gpu" : "";
  if (options_.list) suffix += ".list";
  for (std::size_t key = 0; key < workload.shapes.size(); ++key) {
    Add(workload.shapes[key], weights_);
    Add(workload.shapes[key], gradients_);
    FillInitialWeights(key, weights_.plain[key].Write<float>(), precision());
    Upload(key, weights_);
    keys_.emplace_back(workload.name + "." + std::to_string(key) + suffix);
    store_.Init(keys_[key], weights_.transferred[key]);
  }
}

std::span<float> StoreTrainer::Gradient(std::size_t key) {
  return gradients_.plain[key].Write<float>();
}

std::span<const float> StoreTrainer::Weights(std::size_t key) {
  NDArray& plain = weights_.plain[key];
  const NDArray& pulled = weights_.transferred[key];
  if (mirrored())
    plain.CopyFrom(pulled.dtype() == plain.dtype() ? pulled : pulled.AsType(plain.dtype()));
  return plain.Read<float>();
}

void StoreTrainer::PrepareStep() {
  for (std::size_t key = 0; key < keys_.size(); ++key) Upload(key, gradients_);
}

void StoreTrainer::Step() {
  if (options_.list) {
    store_.PushPull(keys_, gradients_.transferred, weights_.transferred);
  } else {
    for (std::size_t key = 0; key < keys_.size(); ++key) {
      store_.PushPull(keys_[key], gradients_.transferred[key], weights_.transferred[key]);
    }
  }
  store_.WaitAll();
}

std::vector<double> StoreTrainer::MaxOverRanks(std::vector<double> values) {
  const NDArray array = NDArray::FromVector(values);
  store_.Allreduce(array, kvstore::ReduceOp::kMax);
  return array.ToVector<double>();
}

}  // namespace kvbench
