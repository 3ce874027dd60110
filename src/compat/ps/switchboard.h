#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "compat/ps/desk.h"

namespace kvstore::pslite {

// A process's desks, which come and go regardless of the job, and the requests that have come
// before their desk or its handler. Thread-safe.
class Switchboard {
 public:
  // `respond` answers for a SimpleApp that has no handler.
  Switchboard(Desk::Reporter report, std::function<void(const Packet& response)> respond);

  absl::StatusOr<std::shared_ptr<Desk>> Add(Address address);
  // Returns false if it has been removed already.
  bool Remove(const Desk& desk);
  std::vector<std::shared_ptr<Desk>> desks() const;
  void SetHandler(Desk& desk, Event event, Handler handler);

  // A response has no receipt.
  void Deliver(Address to, Packet packet, Receipt receipt);
  // See Desk::Waiting.
  bool IsWaiting(Address address) const;
  // See Desk::SetState. It holds for later desks too.
  void SetState(const absl::Status& state);
  void StopAwaitingCallbacks();
  bool IsAwaiting() const;
  // Keeps the deadlines of held and of awaited requests.
  std::optional<Failure> Check(const Directory& directory, Duration timeout, Instant now);

 private:
  struct Request {
    Packet packet;
    Receipt receipt;
  };
  struct Held {
    std::deque<Request> requests;
    // From the first check.
    std::optional<ProgressTimer> timer;
    // Since a check first found the desk there, with no handler.
    std::optional<Instant> unhandled_since;
  };

  void Release(Desk& desk);
  void AnswerByDefault(Desk& desk, Held& held, Instant now);

  const Desk::Reporter report_;
  const std::function<void(const Packet&)> respond_;
  mutable std::mutex mutex_;
  absl::Status state_;
  std::map<Address, std::shared_ptr<Desk>> desks_;
  // Of the desks that are gone.
  std::map<Address, std::uint64_t> next_numbers_;
  std::map<Address, Held> held_;
};

}  // namespace kvstore::pslite
