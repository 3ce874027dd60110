#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "worker/call.h"

namespace kvstore {

// Tells the user of rows that a full table has refused. The transfer itself has succeeded, and the
// store goes on; only the push's future fails. KVStore calls it on the user's threads, and it
// learns of refusals on the thread that finishes a transfer. Thread-safe.
class Refusals : public std::enable_shared_from_this<Refusals> {
 public:
  static bool CanHappenTo(const Call& call);

  // Returns the completion for the user's future: `transfers`, but failing on a refusal too. Each
  // of `calls` that can be refused must have a summary.
  std::shared_ptr<Completion> Watch(const std::shared_ptr<Completion>& transfers,
                                    std::span<const Call> calls);

  // These return, once, a failure that the user has not heard of: any, or only one whose future has
  // been dropped.
  absl::Status TakeUnheard() { return Take(/*only_dropped=*/false); }
  absl::Status TakeDropped() { return Take(/*only_dropped=*/true); }

 private:
  absl::Status Take(bool only_dropped);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Completion>> failed_;
};

}  // namespace kvstore
