#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "workloads.h"

namespace kvbench {

// One rank of the system under test. Every rank makes the same calls.
class Trainer {
 public:
  virtual ~Trainer() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  // Replaces the tensors with the workload's, set by FillInitialWeights.
  virtual void Load(const Workload& workload) = 0;
  virtual std::span<float> Gradient(std::size_t key) = 0;
  virtual std::span<const float> Weights(std::size_t key) = 0;

  // What is timed: weights -= kLearningRate * the sum of all ranks' gradients, which it may spoil.
  virtual void Step() = 0;

  virtual void Barrier() = 0;
  virtual std::vector<double> MaxOverRanks(std::vector<double> values) = 0;
};

// Parses the flags and returns the workloads that they choose. Throws if they are wrong.
std::vector<Workload> ParseCommandLine(int argc, char** argv, const char* usage);

// Rank 0 prints the result. Throws if any weight is wrong after any step.
void RunBenchmark(const Workload& workload, Trainer& trainer);

}  // namespace kvbench
