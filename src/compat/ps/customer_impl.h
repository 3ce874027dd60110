#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/completion.h"
#include "base/progress_timer.h"
#include "compat/ps/directory.h"
#include "compat/ps/packet_stream.h"
#include "node/host.h"

namespace kvstore::pslite {

using ps::shim::Event;
using ps::shim::Finisher;
using ps::shim::Handler;

struct Address {
  int app_id;
  int customer_id;

  // "app 0, customer 1".
  std::string ToString() const;
  auto operator<=>(const Address&) const = default;
};

// Kept until a request has been handled or dropped. Its sender then gets credit.
using Receipt = std::shared_ptr<const void>;

// "Push", for messages.
const char* NameOf(Packet::Kind kind);

// What is behind a ps::Customer: its unfinished requests, and the thread that runs its handlers and
// callbacks. The program's threads call it through postoffice.cc, and the links' thread through
// CustomerRouter. Thread-safe. None of the program's code runs under its lock.
class CustomerImpl {
 public:
  // Is told what a handler or callback threw.
  using Reporter = std::function<void(const absl::Status&)>;

  struct Ticket {
    int timestamp;
    // The timestamp that the request's packets carry.
    int wire_timestamp;
  };

  // While this lives, the customer whose thread made it, if any, counts as blocked on another app.
  class Waiting {
   public:
    Waiting();
    ~Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
  };

  // A customer numbers its requests on from its predecessor's at that address, so that it cannot
  // take a late response for its own. Its thread keeps it alive until Stop.
  static std::shared_ptr<CustomerImpl> Make(Address address, std::uint64_t first_number,
                                            Reporter report);
  CustomerImpl(Address address, std::uint64_t first_number, Reporter report);

  static bool OnAnyCustomerThread();
  const Address& address() const { return address_; }
  std::uint64_t next_number() const;
  bool is_waiting() const { return waiting_; }

  // Returns the handler that it replaces.
  std::shared_ptr<const Handler> SetHandler(Event event, Handler handler);
  // Returns false if there is no handler for it.
  bool TakeRequest(const Packet& request, const Receipt& receipt);
  void TakeResponse(Packet response);

  // Registers a new request. `from` has the process of each response that is to come.
  absl::StatusOr<Ticket> Expect(Packet::Kind kind, std::vector<int> from, Finisher finish,
                                bool has_callback);
  absl::Status Wait(int timestamp);

  // Unless `state` is OK, drops what is queued, and fails unfinished and later requests with it.
  void SetState(const absl::Status& state);
  // After this, only a request for which Wait has been called has a deadline.
  void StopAwaitingCallbacks();
  bool IsAwaiting() const;
  // Keeps the deadline of the oldest request that is awaited.
  std::optional<Failure> Check(const Directory& directory, Duration timeout, Instant now);

  // Drain waits for what has arrived to be handled, and Stop then ends the thread too. They return
  // false if a handler or callback ran for `limit` without returning. On the customer's own thread
  // they do not wait.
  bool Drain(Duration limit);
  bool Stop(Duration limit);

 private:
  struct Request {
    Packet::Kind kind;
    std::vector<int> missing;
    std::vector<Packet> responses;
    Finisher finish;
    bool waited_for = false;
    // The thread is writing its outputs or running its callback, so it cannot fail yet.
    bool finishing = false;
    std::shared_ptr<Completion> done = std::make_shared<Completion>();
  };
  // A packet for a handler, or else the number of a request that has all its responses.
  struct Task {
    std::shared_ptr<const Handler> handler;
    Packet packet;
    Receipt receipt;
    std::uint64_t number = 0;
  };
  // Tasks run by descending priority, and then in order of arrival.
  using Turn = std::pair<std::int64_t, std::uint64_t>;

  void Run();
  void Handle(const Task& task);
  void Finish(std::uint64_t number);
  void Enqueue(int priority, Task task);
  void Complete(std::uint64_t number);
  std::optional<std::uint64_t> NumberOf(std::uint64_t wire_timestamp) const;
  int TimestampOf(std::uint64_t number) const;
  std::string Describe(std::uint64_t number) const;

  const Address address_;
  const std::uint64_t first_number_;
  const Reporter report_;
  std::atomic<bool> waiting_ = false;

  mutable std::mutex mutex_;
  absl::Status state_;
  std::map<Event, std::shared_ptr<const Handler>> handlers_;
  std::uint64_t next_number_;
  std::map<std::uint64_t, Request> requests_;
  std::set<std::uint64_t> awaited_;
  // The oldest awaited request at the last check, and whether it or an older one has had a response
  // since then.
  std::optional<std::uint64_t> timed_;
  bool progressed_ = false;
  ProgressTimer timer_;

  std::map<Turn, Task> queue_;
  std::uint64_t tasks_made_ = 0;
  std::uint64_t tasks_done_ = 0;
  bool stopping_ = false;
  std::condition_variable task_made_;
  std::condition_variable task_done_;
  std::unique_ptr<Host::Thread> thread_;
};

}  // namespace kvstore::pslite
