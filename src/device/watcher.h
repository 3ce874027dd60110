#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/time.h"
#include "device/polling.h"
#include "device/stream.h"

namespace kvstore {

// Runs callbacks when GPUs reach events, on a polling thread that starts with the first call. The
// worker's Engine uses it to hold a transfer until earlier kernels have ended. Thread-safe.
class Watcher {
 public:
  using Callback = std::function<void(const absl::Status&)>;

  explicit Watcher(Duration timeout) : timeout_(timeout) {}
  ~Watcher() { Stop(); }

  // The status is a failure if the GPU fails, or its stream goes `timeout` without progress.
  void When(Event event, Callback callback);
  // Ends the thread, and drops the callbacks that have not run. A callback must not call this.
  void Stop();

 private:
  struct Entry {
    Event event;
    Callback callback;
  };
  // One stream's events are reached in order, so only the first needs polling.
  struct Queue {
    Stream stream;
    Polling polling;
    std::deque<Entry> entries;
  };

  void Run();
  void Enqueue(Entry entry);
  static void Poll(Queue& queue);

  const Duration timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Entry> arrivals_;
  bool stopped_ = false;
  std::thread thread_;
  // Only the polling thread touches these.
  std::list<Queue> queues_;
};

// Keeps `owner` until `event`, and may then drop it on another thread.
void KeepUntil(const Event& event, std::shared_ptr<void> owner);
// Keeps `owner` until the work now in `stream` has ended. Does not throw, since a GPU that has
// failed uses no memory any more.
void KeepForQueuedWork(const Stream& stream, const std::shared_ptr<void>& owner);

// Returns one pointer that keeps all of `owners` alive.
template <typename Owners>
std::shared_ptr<void> MakeOneOwner(Owners owners) {
  return std::make_shared<Owners>(std::move(owners));
}

}  // namespace kvstore
