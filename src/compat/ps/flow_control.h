#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/progress_timer.h"
#include "compat/ps/customer_impl.h"
#include "compat/ps/directory.h"
#include "compat/ps/packet_stream.h"

// An app may have a window of bytes in requests that one node's handler has not yet returned from.
// Credit does not wait for the response, since a handler may put that off until more requests come.
//
// Handlers and callbacks wait for credit too, so those of different nodes can wait for each other
// in a circle. A probe finds that: it goes from one waiting app to the next, and if it comes back,
// the window is doubled for handlers and callbacks.
namespace kvstore::pslite {

// The sender's side. The program's threads wait here for room, and the links' thread brings credit
// and makes the checks. Thread-safe.
class SendWindows {
 public:
  explicit SendWindows(std::uint64_t window_bytes) : window_bytes_(window_bytes) {}

  // Blocks until the route has room, its recipient has left, or Close is called.
  void AwaitRoom(const Route& route);
  void Charge(const Packet& request);
  // `handled` counts from the start of the job, so a credit that is lost does no harm.
  void OnCredit(const Route& route, std::uint64_t handled);
  // Credits all that has been sent to a process.
  void CreditAll(const Directory& directory, int process);
  void Close();

  bool HasWaiters() const;
  // For each tick. Keeps the waiters' deadlines.
  std::optional<Failure> Check(const Directory& directory, Duration timeout, Instant now);

  // For each tick: a new probe for each route on which a handler or callback has had no credit
  // since the last.
  std::vector<FlowNotice> MakeProbes(int self);
  void OnProbeReturned(std::uint64_t number);
  // Every route that has been used.
  std::vector<Route> routes() const;

 private:
  struct Window {
    std::uint64_t sent = 0;
    std::uint64_t handled = 0;
    // The last request does not count, so that even large ones travel while another is handled.
    std::uint64_t last_cost = 0;
    // What handlers and callbacks may send beyond the window.
    std::uint64_t overdraft = 0;
    int waiters = 0;
    int waiting_handlers = 0;
    bool progressed = true;
    ProgressTimer timer;
    // Since the last credit: whether a handler was seen waiting, and the first probe that went out.
    bool stalled = false;
    std::optional<std::uint64_t> first_probe;
  };

  void NoteProgress(Window& window);

  const std::uint64_t window_bytes_;
  mutable std::mutex mutex_;
  std::condition_variable room_made_;
  std::map<Route, Window> windows_;
  std::uint64_t probes_made_ = 0;
  bool closed_ = false;
};

// The receiver's side. Only the links' thread calls it, but any thread may drop a Receipt.
class Credits {
 public:
  // `on_due` is called, on any thread and perhaps after this is gone, when a good part of a window
  // has been handled.
  Credits(std::uint64_t window_bytes, std::function<void()> on_due);

  // `request.peer` is still its recipient.
  Receipt Receive(int process, const Packet& request);
  // What has been handled since the last call, and the processes to tell.
  std::vector<std::pair<int, FlowNotice>> Take();

 private:
  struct Account {
    const std::uint64_t step;
    const std::function<void()> on_due;
    std::atomic<std::uint64_t> handled = 0;
    std::uint64_t told = 0;
  };

  const std::uint64_t step_;
  const std::function<void()> on_due_;
  std::map<std::pair<int, Route>, std::shared_ptr<Account>> accounts_;
};

}  // namespace kvstore::pslite
