#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kvstore/buffer.h"
#include "node/rule_cache.h"
#include "server/sessions.h"

namespace kvstore {

// One worker's push or skip of one block.
struct Contribution : Request {
  // Null for a skip.
  std::shared_ptr<const BoundSettings> settings;
  std::uint64_t stamp = 0;
  // While it waits unparked, this identifies it in the queue of Rounds. Otherwise it is 0.
  std::uint64_t unparked_id = 0;
};

// A block's open synchronous round, which counts distinct workers and not messages. Rounds fills it
// on the lane's thread. It is not replicated: if the primary dies, the workers send their pushes
// again.
class Round {
 public:
  using Contributions = absl::InlinedVector<Contribution, 2>;

  Round(int num_workers, std::uint32_t epoch) : index_of_(num_workers, kMissing), epoch_(epoch) {}

  std::uint32_t epoch() const { return epoch_; }

  Contribution* Find(int rank) {
    return index_of_[rank] == kMissing ? nullptr : &contributions_[index_of_[rank]];
  }

  void Add(Contribution contribution) {
    index_of_[contribution.rank] = static_cast<int>(contributions_.size());
    contributions_.push_back(std::move(contribution));
  }

  // Whether every worker has arrived or is `absent(rank)`. Over a whole round, linear in workers.
  template <typename Absent>
  bool Complete(const Absent& absent) {
    while (first_missing_ < std::ssize(index_of_) &&
           (index_of_[first_missing_] != kMissing || absent(first_missing_))) {
      ++first_missing_;
    }
    return first_missing_ == std::ssize(index_of_);
  }

  // Ordered by rank, so that the order of arrival cannot change a sum.
  Contributions Close() && {
    std::sort(contributions_.begin(), contributions_.end(),
              [](const Contribution& a, const Contribution& b) { return a.rank < b.rank; });
    return std::move(contributions_);
  }

 private:
  static constexpr int kMissing = -1;

  absl::InlinedVector<int, 4> index_of_;
  Contributions contributions_;
  std::uint32_t epoch_;
  int first_missing_ = 0;
};

}  // namespace kvstore
