#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kvstore/buffer.h"
#include "node/rule_cache.h"
#include "protocol/batch.h"

namespace kvstore {

// One worker's push or skip of one block.
struct Contribution {
  int rank = 0;
  Record record;
  Buffer gradient;
  // Null for a skip.
  std::shared_ptr<const BoundSettings> settings;
  // Not yet given back: the gradient still lies where the van put it.
  std::uint64_t credit = 0;
  bool in_grace = false;
};

// A block's open synchronous round. It counts distinct workers, not messages.
class Round {
 public:
  using Contributions = absl::InlinedVector<Contribution, 2>;

  explicit Round(int num_workers) : arrived_(num_workers, false) {}

  bool Has(int rank) const { return arrived_[rank]; }

  // Returns its index.
  std::size_t Add(Contribution contribution) {
    arrived_[contribution.rank] = true;
    contributions_.push_back(std::move(contribution));
    return contributions_.size() - 1;
  }
  Contribution& at(std::size_t index) { return contributions_[index]; }

  // Whether every worker has arrived or is `absent(rank)`. Over a whole round, linear in workers.
  template <typename Absent>
  bool Complete(const Absent& absent) {
    while (first_missing_ < std::ssize(arrived_) &&
           (Has(first_missing_) || absent(first_missing_))) {
      ++first_missing_;
    }
    return first_missing_ == std::ssize(arrived_);
  }

  // Ordered by rank, so that the order of arrival cannot change a sum.
  Contributions Close() && {
    std::sort(contributions_.begin(), contributions_.end(),
              [](const Contribution& a, const Contribution& b) { return a.rank < b.rank; });
    return std::move(contributions_);
  }

 private:
  absl::InlinedVector<bool, 16> arrived_;
  Contributions contributions_;
  int first_missing_ = 0;
};

}  // namespace kvstore
