#pragma once

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "base/completion.h"

namespace kvstore {

// Lets a user's thread wait for a result from an event loop, as in SchedulerClient::Ask and
// Engine::AskEach. The waiter posts a Giver to the loop, which is responsible for the deadline.
template <typename T>
class Handoff {
  struct Slot {
    Completion filled;
    absl::StatusOr<T> result = absl::CancelledError("the loop has ended");
  };

 public:
  // The result arrives when the last reference to this is dropped.
  class Giver {
   public:
    explicit Giver(std::shared_ptr<Slot> slot) : slot_(std::move(slot)) {}
    ~Giver() { slot_->filled.Finish(absl::OkStatus()); }
    Giver(const Giver&) = delete;
    Giver& operator=(const Giver&) = delete;

    void Set(absl::StatusOr<T> result) { slot_->result = std::move(result); }

   private:
    std::shared_ptr<Slot> slot_;
  };

  // Call this once, and keep no reference.
  std::shared_ptr<Giver> MakeGiver() { return std::make_shared<Giver>(slot_); }

  // Blocks until the Giver is gone. Fails with kCancelled if it has set nothing.
  absl::StatusOr<T> Take() {
    if (absl::Status waited = slot_->filled.Wait(); !waited.ok()) return waited;
    return std::move(slot_->result);
  }

 private:
  std::shared_ptr<Slot> slot_ = std::make_shared<Slot>();
};

}  // namespace kvstore
