// The same steps as a Gloo allreduce of each tensor over loopback, then SGD.

#include <gflags/gflags.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "benchmark.h"
#include "exit_status.h"
#include "plain_trainer.h"

DEFINE_int32(rank, 0, "This process's rank");
DEFINE_int32(ranks, 1, "How many processes there are");
DEFINE_string(rendezvous, "", "An empty directory, the same for every rank");
DEFINE_bool(poll, false, "Poll the sockets, with no I/O thread. Only for the scalar workload");

namespace kvbench {
namespace {

// Of gloo::allreduce and the three algorithm classes, the plain ring was fastest for small tensors,
// and halving and doubling for large ones. Each is set up once, outside the timing.
std::unique_ptr<gloo::Algorithm> PlanSum(const std::shared_ptr<gloo::Context>& context,
                                         std::span<float> values) {
  constexpr std::size_t kMostBytesForTheRing = 256 << 10;
  const std::vector<float*> arrays = {values.data()};
  const int size = static_cast<int>(values.size());
  if (values.size_bytes() <= kMostBytesForTheRing) {
    return std::make_unique<gloo::AllreduceRing<float>>(context, arrays, size);
  }
  return std::make_unique<gloo::AllreduceHalvingDoubling<float>>(context, arrays, size);
}

class GlooTrainer final : public PlainTrainer {
 public:
  GlooTrainer() : context_(std::make_shared<gloo::rendezvous::Context>(FLAGS_rank, FLAGS_ranks)) {
    gloo::transport::tcp::attr loopback;
    loopback.hostname = "127.0.0.1";
    auto device = gloo::transport::tcp::CreateDevice(loopback);
    gloo::rendezvous::FileStore store(FLAGS_rendezvous);
    context_->connectFullMesh(store, device);
    for (int peer = 0; FLAGS_poll && peer < FLAGS_ranks; ++peer) {
      if (peer != FLAGS_rank) context_->getPair(peer)->setSync(/*sync=*/true, /*busyPoll=*/true);
    }
    barrier_ = std::make_unique<gloo::BarrierAllToAll>(context_);
  }

  int rank() const override { return context_->rank; }
  int ranks() const override { return context_->size; }

  void Load(const Workload& workload) override {
    sums_.clear();
    PlainTrainer::Load(workload);
    for (std::size_t key = 0; key < keys(); ++key)
      sums_.push_back(PlanSum(context_, Gradient(key)));
  }

  void Step() override {
    for (std::size_t key = 0; key < keys(); ++key) {
      sums_[key]->run();
      Descend(key);
    }
  }

  void Barrier() override { barrier_->run(); }

  std::vector<double> MaxOverRanks(std::vector<double> values) override {
    gloo::AllreduceRing<double> maximum(context_, {values.data()}, static_cast<int>(values.size()),
                                        gloo::ReductionFunction<double>::max);
    maximum.run();
    Barrier();  // A rank that leaves closes its connections under the others.
    return values;
  }

 private:
  std::shared_ptr<gloo::rendezvous::Context> context_;
  std::unique_ptr<gloo::Algorithm> barrier_;
  std::vector<std::unique_ptr<gloo::Algorithm>> sums_;
};

}  // namespace
}  // namespace kvbench

int main(int argc, char** argv) {
  return kvbench::ExitStatusOf("kvbench_gloo", [&] {
    const std::vector<kvbench::Workload> workloads =
        kvbench::ParseCommandLine(argc, argv, "times allreduce and SGD. scripts/bench runs it.");
    kvbench::GlooTrainer trainer;
    for (const kvbench::Workload& workload : workloads) kvbench::RunBenchmark(workload, trainer);
  });
}
