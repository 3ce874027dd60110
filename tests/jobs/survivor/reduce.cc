#include <algorithm>
#include <csignal>
#include <random>
#include <thread>

#include "scenarios.h"

namespace survivor {
namespace {

using kvstore::NDArray;
using Clock = std::chrono::steady_clock;

constexpr std::int64_t kSteps = 20;
constexpr std::int64_t kSummedSize = 400'000;

void KillSelfWithin(Clock::duration limit) {
  std::random_device random;
  const Clock::duration delay(std::uniform_int_distribution<Clock::rep>(0, limit.count())(random));
  std::thread([delay] {
    std::this_thread::sleep_for(delay);
    std::raise(SIGKILL);
  }).detach();
}

bool AllAre(const NDArray& array, std::int64_t value) {
  return std::ranges::count(array.Read<float>(), static_cast<float>(value)) == array.size();
}

void CheckAllreduce(kvstore::KVStore& kv, std::int64_t step) {
  const std::int64_t workers = kv.num_workers();
  const NDArray array = NDArray::Full({kSummedSize}, static_cast<double>(step * 100 + kv.rank()));
  kv.Allreduce(array);
  Expect(AllAre(array, step * 100 * workers + workers * (workers - 1) / 2), "the sum", step);
}

void CheckAllgather(kvstore::KVStore& kv, std::int64_t step) {
  const NDArray whole = NDArray::Zeros({kv.num_workers(), kSummedSize});
  kv.Allgather(NDArray::Full({kSummedSize}, static_cast<double>(step * 100 + kv.rank())), whole);
  for (int rank = 0; rank < kv.num_workers(); ++rank)
    Expect(AllAre(whole.Slice(rank, rank + 1), step * 100 + rank), "a gathered part", step);
}

void CheckReduceScatter(kvstore::KVStore& kv, std::int64_t step) {
  const NDArray whole = NDArray::Empty({kv.num_workers(), kSummedSize});
  for (int rank = 0; rank < kv.num_workers(); ++rank)
    whole.Slice(rank, rank + 1).Fill(static_cast<double>(step * 100 + rank));
  const NDArray part = NDArray::Zeros({kSummedSize});
  kv.ReduceScatter(whole, part);
  Expect(AllAre(part, (step * 100 + kv.rank()) * kv.num_workers()), "a reduced part", step);
}

}  // namespace

void Scatter(const Script& script, const kvstore::Registry& registry) {
  const auto kv = kvstore::KVStore::Create("dist_sync", registry);
  NDArray stop = NDArray::Zeros({});
  for (std::int64_t step = 0; stop.Item() == 0; ++step) {
    // The numbers must stay exact in float32.
    CheckAllgather(*kv, step % 10'000);
    CheckReduceScatter(*kv, step % 10'000);
    SayStep(step);
    stop.Fill(script.SaysStop() ? 1 : 0);
    kv->Allreduce(stop);
  }
  kv->Close();
}

void Reduce(const Script& script, const kvstore::Registry& registry) {
  const auto kv = kvstore::KVStore::Create("dist_sync", registry);
  const std::string call = script.Text("call");
  const auto check = call == "allgather"        ? CheckAllgather
                     : call == "reduce_scatter" ? CheckReduceScatter
                                                : CheckAllreduce;
  const std::int64_t workers = kv->num_workers();
  const NDArray ones = NDArray::Full({kSummedSize}, 1);
  const NDArray weight = NDArray::Zeros({kSummedSize});
  kv->SetOptimizer("add");
  kv->Init("w", weight);

  const kvstore::ResumePoint start = kv->Resume({"w"});
  Clock::duration took{};
  for (std::int64_t step = start.collective_calls; step < kSteps; ++step) {
    if (step >= start.steps) {
      kv->PushPull("w", ones, weight);
      Expect(AllAre(weight, (step + 1) * workers), "w", step);
    }
    const bool dies = kv->rank() == 1 && step > start.collective_calls;
    if (dies) KillSelfWithin(took);
    const Clock::time_point began = Clock::now();
    check(*kv, step);
    if (dies) std::raise(SIGKILL);
    took = Clock::now() - began;
  }
  kv->Close();
}

}  // namespace survivor
