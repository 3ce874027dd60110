#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "compat/ps/customer_impl.h"

namespace kvstore::pslite {

// Hands each arriving packet to its customer, and holds a request that comes before its customer or
// its handler. A process has one, which outlives jobs as its customers may. The program's threads
// add and remove customers, and Session delivers on the links' thread. Thread-safe.
class CustomerRouter {
 public:
  // `respond` answers for a SimpleApp that has no handler.
  CustomerRouter(CustomerImpl::Reporter report,
                 std::function<void(const Packet& response)> respond);

  absl::StatusOr<std::shared_ptr<CustomerImpl>> Add(Address address);
  // Returns false if it has been removed already.
  bool Remove(const CustomerImpl& customer);
  std::vector<std::shared_ptr<CustomerImpl>> customers() const;
  void SetHandler(CustomerImpl& customer, Event event, Handler handler);

  // A response has no receipt.
  void Deliver(Address to, Packet packet, Receipt receipt);
  // See CustomerImpl::Waiting.
  bool IsWaiting(Address address) const;
  // See CustomerImpl::SetState. It holds for later customers too.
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
    // Started by the first check that finds these requests.
    std::optional<ProgressTimer> timer;
    // When a check first found the customer there, with no handler.
    std::optional<Instant> unhandled_since;
  };

  void Release(CustomerImpl& customer);
  void AnswerByDefault(CustomerImpl& customer, Held& held, Instant now);

  const CustomerImpl::Reporter report_;
  const std::function<void(const Packet&)> respond_;
  mutable std::mutex mutex_;
  absl::Status state_;
  std::map<Address, std::shared_ptr<CustomerImpl>> customers_;
  // Where each removed customer's numbering of requests stopped.
  std::map<Address, std::uint64_t> next_numbers_;
  std::map<Address, Held> held_;
};

}  // namespace kvstore::pslite
