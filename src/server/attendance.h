#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "protocol/control.pb.h"
#include "protocol/key_spec.h"

namespace kvstore {

// Which workers a round need not wait for, because they have joined or closed.
class Attendance {
 public:
  explicit Attendance(int num_workers) : workers_(num_workers) {}

  void SitOut(int rank, const proto::SitOut& notice) {
    Worker& worker = workers_[rank];
    worker.epoch = notice.epoch();
    worker.for_good = notice.for_good();
    worker.busy = {notice.busy().begin(), notice.busy().end()};
  }

  void Release(int rank, KeyId key) { workers_[rank].busy.erase(key); }

  // Once true for a key and epoch, it stays true while any round of that epoch is open.
  bool Absent(int rank, KeyId key, std::uint32_t epoch) const {
    const Worker& worker = workers_[rank];
    if (worker.epoch == epoch) return !worker.busy.contains(key);
    return worker.for_good && worker.epoch < epoch;
  }

  bool Closed(int rank) const { return workers_[rank].for_good; }

 private:
  struct Worker {
    std::optional<std::uint32_t> epoch;
    bool for_good = false;
    absl::flat_hash_set<KeyId> busy;
  };

  std::vector<Worker> workers_;
};

}  // namespace kvstore
