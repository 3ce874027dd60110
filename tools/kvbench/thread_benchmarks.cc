#include <unistd.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "benchmark.h"
#include "measurements.h"
#include "server_memory.h"
#include "thread_times.h"

namespace kvbench {
namespace {

using kvstore::KVStore;

// Rank 0 watches the servers.
std::vector<ThreadTimes> WatchedServers(const KVStore& store) {
  if (store.rank() != 0 || !store.type().starts_with("dist")) return {};
  const std::vector<pid_t> servers = AllProcessesOf("server", store.num_servers());
  return {servers.begin(), servers.end()};
}

void MeasureThreads(KVStore& store, const std::string& name, StepCounts counts,
                    const CheckedStep& take_step) {
  ThreadTimes worker(getpid());
  std::vector<ThreadTimes> servers = WatchedServers(store);
  const Stopwatch watch = [&](const std::function<void()>& work) {
    // The barriers keep every worker's step within the servers' span.
    for (ThreadTimes& server : servers) server.Start();
    store.Barrier();
    worker.Start();
    const double took = MillisecondsOf(work);
    worker.Stop();
    store.Barrier();
    for (ThreadTimes& server : servers) server.Stop();
    return took;
  };
  for (int step = 0; step < counts.warm_up + counts.timed; ++step) {
    take_step(step, step < counts.warm_up ? kWallClock : watch);
  }

  const auto highest = kvstore::NDArray::FromVector(
      std::vector{worker.BusiestShare(), worker.Milliseconds() / counts.timed});
  store.Allreduce(highest, kvstore::ReduceOp::kMax);
  if (store.rank() != 0) return;
  std::vector<Series> figures = {{"worker_share", {highest.Read<double>()[0]}},
                                 {"worker_cpu_ms", {highest.Read<double>()[1]}}};
  if (!servers.empty()) {
    const ThreadTimes& server = *std::ranges::max_element(servers, {}, &ThreadTimes::BusiestShare);
    figures.push_back({"server_share", {server.BusiestShare()}});
    figures.push_back({"server_cpu_ms", {server.Milliseconds() / counts.timed}});
  }
  Report(name, figures);
}

}  // namespace

void MeasureThreadsInSteps(KVStore& store, const Workload& workload, const StepOptions& options) {
  StoreTrainer trainer(store, options);
  trainer.Load(workload);
  MeasureThreads(
      store, workload.name, StepCounts::For(workload),
      [&](int step, const Stopwatch& watch) { return RunStep(workload, step, trainer, watch); });
}

void MeasureThreadsInTables(KVStore& store, std::int64_t rows) {
  MeasureThreads(store, "table", StepCounts::For({.default_steps = 15}),
                 MakeTableStep(store, rows));
}

}  // namespace kvbench
