#include "server/update_queue.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace kvstore {

UpdateQueue::UpdateQueue(ShardContext& context, int threads) : context_(context), crew_(threads) {
  updaters_.reserve(threads);
  while (std::ssize(updaters_) < threads) updaters_.emplace_back(context.pool);
}

void UpdateQueue::Add(Block& block, std::unique_ptr<Update> update) {
  block.queued = true;
  queued_.push_back({&block, std::move(update)});
}

void UpdateQueue::RunNow(Update& update) {
  update.Begin();
  Finish(update, Compute(update, updaters_.front()));
}

void UpdateQueue::Settle() {
  if (queued_.empty()) return;
  std::vector<Queued> batch = std::exchange(queued_, {});
  for (Queued& each : batch) {
    each.block->queued = false;
    each.update->Begin();
  }
  crew_.Run(batch.size(), [&](std::size_t job, int thread) {
    batch[job].outcome = Compute(*batch[job].update, updaters_[thread]);
  });
  for (Queued& each : batch) Finish(*each.update, std::move(each.outcome));
}

absl::Status UpdateQueue::Compute(Update& update, BlockUpdater& updater) {
  absl::Status outcome;
  const absl::Status thrown = Catching([&] { outcome = update.Compute(updater); });
  return thrown.ok() ? outcome : thrown;
}

void UpdateQueue::Finish(Update& update, absl::Status outcome) {
  outcome.ok() ? update.Finish() : context_.FailHere(std::move(outcome));
}

int UpdateThreads(const Config& config, const JobMap& map, ServerId self, int cores) {
  if (config.server_threads) return *config.server_threads;
  // Beyond this, the one thread that moves the messages is the limit.
  constexpr int kMost = 4;
  const auto is_here = [&](const proto::Seat& seat) {
    return IsLive(seat) && seat.node().host() == map.server(self).node().host();
  };
  const auto neighbours = std::ranges::count_if(map.proto().workers(), is_here) +
                          std::ranges::count_if(map.proto().servers(), is_here);
  return std::clamp(cores / std::max(static_cast<int>(neighbours), 1), 1, kMost);
}

}  // namespace kvstore
