#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"

namespace kvstore {

// The state behind a Future: finished once, by whoever does the work. That party owns the deadline.
// Thread-safe.
class Completion {
 public:
  // Settled: its callbacks have run too.
  enum class Stage { kPending, kDone, kSettled };
  using Callback = std::function<void(const absl::Status&)>;

  Completion() = default;
  ~Completion();
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;

  // Finishes when all of `parts` have, with the first failure among them.
  static std::shared_ptr<Completion> All(std::span<const std::shared_ptr<Completion>> parts);

  // Wakes the waiters, then runs the callbacks. The caller keeps the object alive meanwhile.
  void Finish(absl::Status status);

  bool done() const { return Reached(Stage::kDone); }
  bool settled() const { return Reached(Stage::kSettled); }
  // Only once done.
  const absl::Status& status() const { return status_; }

  // Returns the outcome. On a thread that must not block, fails instead and leaves done() false;
  // so it does, with kCancelled, when the thread is interrupted.
  absl::Status Wait(Stage until = Stage::kDone);

  // Runs `callback` on the finishing thread, or now if done.
  void OnDone(Callback callback);

  // Whether a user has waited for it, or asked to be called.
  bool heard() const { return heard_.load(std::memory_order_relaxed); }
  void MarkHeard() { heard_.store(true, std::memory_order_relaxed); }

 private:
  // Every transfer has a completion, so it is kept small and takes no lock.
  struct Listener {
    Callback callback;
    Listener* next = nullptr;
  };
  // Stands for the list once Finish has taken it.
  static Listener* Closed();

  bool Reached(Stage stage) const { return stage_.load(std::memory_order_acquire) >= stage; }

  std::atomic<Stage> stage_ = Stage::kPending;
  std::atomic<bool> heard_ = false;
  // Saves Finish a system call.
  std::atomic<bool> has_sleeper_ = false;
  absl::Status status_;
  // The newest first.
  std::atomic<Listener*> listeners_ = nullptr;
};

// For threads that finish completions: a callback that blocked there would wait for itself.
void ForbidBlockingOnThisThread();
// The same for one call that does not throw, on a thread that may block otherwise.
void RunWithoutBlocking(const std::function<void()>& work);
bool MayBlock();
absl::Status CheckMayBlock();

// Makes this thread's waits call `block(ready)`, which returns once ready() holds. With it, a
// simulator runs one thread at a time.
using BlockFunction = std::function<void(const std::function<bool()>& ready)>;
void BlockThisThreadWith(BlockFunction block);

}  // namespace kvstore
