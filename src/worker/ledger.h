#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/completion.h"
#include "protocol/key_spec.h"

namespace kvstore {

// A worker's unfinished transfers, as its callers see them. A key's finish in order.
class Ledger {
 public:
  using Completions = std::vector<std::shared_ptr<Completion>>;

  class Account {
   public:
    // Queued transfers keep their arrays alive, so a program that never waits must be made to.
    // Returns the transfer to wait for before `key` gets another, or null.
    std::shared_ptr<Completion> Backlog(const KeySpec& key) {
      while (!open_.empty() && open_.front()->settled()) open_.pop_front();
      const std::size_t limit = std::clamp(kBacklogBytes / std::max<std::size_t>(key.nbytes(), 1),
                                           kShortestBacklog, kLongestBacklog);
      return open_.size() >= limit ? open_.front() : nullptr;
    }

    void Add(std::shared_ptr<Completion> done) { open_.push_back(std::move(done)); }

   private:
    friend class Ledger;
    static constexpr std::size_t kBacklogBytes = std::size_t{256} << 20;
    static constexpr std::size_t kShortestBacklog = 8;
    static constexpr std::size_t kLongestBacklog = 1024;

    std::deque<std::shared_ptr<Completion>> open_;
  };

  // The address is stable.
  Account& For(KeyId key) { return accounts_[key]; }

  Completions Unsettled() const {
    Completions unsettled;
    for (const auto& [key, account] : accounts_) {
      std::copy_if(account.open_.begin(), account.open_.end(), std::back_inserter(unsettled),
                   [](const auto& completion) { return !completion->settled(); });
    }
    return unsettled;
  }

 private:
  std::unordered_map<KeyId, Account> accounts_;
};

}  // namespace kvstore
