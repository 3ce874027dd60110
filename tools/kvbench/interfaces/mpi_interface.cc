#include <mpi.h>

#include "interface.h"

namespace kvbench {
namespace {

// MPI's default error handler aborts, so no call's result needs a check.
class MpiInterface final : public Interface {
 public:
  MpiInterface() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  }
  MpiInterface(const MpiInterface&) = delete;
  MpiInterface& operator=(const MpiInterface&) = delete;
  ~MpiInterface() override { MPI_Finalize(); }

  Calls Bind(const Batch& batch) override {
    if (batch.codec != std::string("none")) return {};
    const auto sum = [](const void* values, float* outs, std::int64_t floats) {
      MPI_Allreduce(values, outs, static_cast<int>(floats), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
    const auto sum_each = [&batch, sum] {
      for (std::int64_t at = 0; at < batch.floats(); at += batch.size) {
        sum(batch.values + at, batch.outs + at, batch.size);
      }
    };
    const int floats = static_cast<int>(batch.floats());
    return {
        // MPI takes no list of arrays.
        {"pushpull", sum_each},
        {"pushpull_each", sum_each},
        {"barrier", [] { MPI_Barrier(MPI_COMM_WORLD); }},
        {"broadcast",
         [&batch, floats] { MPI_Bcast(batch.outs, floats, MPI_FLOAT, 0, MPI_COMM_WORLD); }},
        {"allreduce", [&batch, sum] { sum(MPI_IN_PLACE, batch.outs, batch.floats()); }},
    };
  }
};

}  // namespace

std::unique_ptr<Interface> OpenInterface() { return std::make_unique<MpiInterface>(); }

}  // namespace kvbench
