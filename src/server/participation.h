#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "protocol/job_map.h"

namespace kvstore {

// Tracks the workers that a round need not wait for, because they have called Join, closed or died.
// ShardStore feeds it, and Rounds and Primary ask it, on the lane's thread. A worker repeats its
// notice on each new connection, so this is not replicated.
class Participation {
 public:
  void SetMap(const JobMap& map) {
    workers_.resize(map.proto().workers_size());
    shrinks_ = map.on_worker_death() == WorkerPolicy::kShrink;
    for (int rank = 0; rank < std::ssize(workers_); ++rank) {
      const proto::NodeSlot& slot = map.worker(rank);
      Worker& worker = workers_[rank];
      if (worker.since != slot.since()) worker = {.since = slot.since()};
      worker.state = slot.state();
    }
  }

  void SitOut(int rank, const proto::SitOut& notice) {
    Worker& worker = workers_[rank];
    worker.epoch = notice.epoch();
    worker.for_good = notice.for_good();
    worker.busy = {notice.busy().begin(), notice.busy().end()};
  }

  void Release(int rank, KeyId key) { workers_[rank].busy.erase(key); }
  void SayGoodbye(int rank) { workers_[rank].said_goodbye = true; }

  // Once true for a key and epoch, it stays true while any round of that epoch is open and the map
  // is the same.
  bool Absent(int rank, const KeySpec& key, std::uint32_t epoch) const {
    const Worker& worker = workers_[rank];
    if (Gone(rank)) return true;
    // A collective call goes on without a worker that dies in it, and is then made again.
    if (IsScratch(key.id()) && worker.since > key.map_number()) return true;
    if (worker.epoch == epoch) return !worker.busy.contains(key.id());
    return worker.for_good && worker.epoch < epoch;
  }

  // Whether the rank's worker is dead in a job that shrinks. Rounds then count as its skips.
  bool Vacant(int rank) const { return shrinks_ && workers_[rank].state == proto::NodeSlot::DEAD; }
  bool SaidGoodbye(int rank) const { return workers_[rank].said_goodbye; }
  bool Gone(int rank) const {
    return workers_[rank].state == proto::NodeSlot::LEFT || SaidGoodbye(rank) || Vacant(rank);
  }

 private:
  struct Worker {
    std::uint64_t since = 0;
    proto::NodeSlot::State state = proto::NodeSlot::PRESENT;
    std::optional<std::uint32_t> epoch;
    bool for_good = false;
    bool said_goodbye = false;
    absl::flat_hash_set<KeyId> busy;
  };

  std::vector<Worker> workers_;
  bool shrinks_ = false;
};

}  // namespace kvstore
