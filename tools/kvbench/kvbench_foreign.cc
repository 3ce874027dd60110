// Lends the workloads, the timing and the checks to a peer in another language, through a C ABI.

#include <cstddef>
#include <vector>

#include "benchmark.h"
#include "exit_status.h"
#include "plain_trainer.h"
#include "values.h"

namespace kvbench {

// peers/mxnet_steps.py mirrors this.
struct Peer {
  int rank;
  int ranks;
  // Called for each key in order. The peer uses the memory in place.
  void (*add_key)(float* weights, float* gradient, std::size_t size);
  void (*step)();
  void (*barrier)();
};

namespace {

class ForeignTrainer final : public PlainTrainer {
 public:
  explicit ForeignTrainer(const Peer& peer) : peer_(peer) {}

  int rank() const override { return peer_.rank; }
  int ranks() const override { return peer_.ranks; }

  void Load(const Workload& workload) override {
    PlainTrainer::Load(workload);
    for (std::size_t key = 0; key < keys(); ++key) {
      peer_.add_key(MutableWeights(key).data(), Gradient(key).data(), Gradient(key).size());
    }
  }

  void Step() override { peer_.step(); }
  void Barrier() override { peer_.barrier(); }

  // A parameter server may have no such call. Rank 0's own times can only flatter the peer.
  std::vector<double> MaxOverRanks(std::vector<double> values) override { return values; }

 private:
  const Peer peer_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) float KvbenchLearningRate() {
  return kLearningRate;
}

// Takes kvbench's flags for one workload, and returns an exit status.
extern "C" __attribute__((visibility("default"))) int KvbenchRun(int argc, char** argv,
                                                                 const Peer* peer) {
  return ExitStatusOf("kvbench_foreign", [&] {
    ForeignTrainer trainer(*peer);
    RunBenchmark(OnlyOne(ParseCommandLine(argc, argv, "is run by scripts/bench")), trainer);
  });
}

}  // namespace kvbench
