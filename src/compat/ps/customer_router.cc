#include "compat/ps/customer_router.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"

namespace kvstore::pslite {
namespace {

// An app's constructor returns before its handle can be set, and a request that was waiting for it
// must not get the default answer in between.
constexpr Duration kTimeToSetHandle = std::chrono::milliseconds(200);

bool IsSimple(const Packet& request) { return request.kind == Packet::Kind::kSimple; }

}  // namespace

CustomerRouter::CustomerRouter(CustomerImpl::Reporter report,
                               std::function<void(const Packet&)> respond)
    : report_(std::move(report)), respond_(std::move(respond)) {}

absl::StatusOr<std::shared_ptr<CustomerImpl>> CustomerRouter::Add(Address address) {
  const std::lock_guard lock(mutex_);
  if (customers_.contains(address)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("this process already has %s. Give each app its own app_id or customer_id.",
                        address.ToString()));
  }
  std::shared_ptr<CustomerImpl> customer;
  KV_RETURN_IF_ERROR(
      Catching([&] { customer = CustomerImpl::Make(address, next_numbers_[address], report_); }));
  customer->SetState(state_);
  return customers_[address] = customer;
}

bool CustomerRouter::Remove(const CustomerImpl& customer) {
  const std::lock_guard lock(mutex_);
  const auto found = customers_.find(customer.address());
  if (found == customers_.end() || found->second.get() != &customer) return false;
  next_numbers_[customer.address()] = customer.next_number();
  customers_.erase(found);
  return true;
}

std::vector<std::shared_ptr<CustomerImpl>> CustomerRouter::customers() const {
  const std::lock_guard lock(mutex_);
  const auto all = std::views::values(customers_);
  return {all.begin(), all.end()};
}

void CustomerRouter::SetHandler(CustomerImpl& customer, Event event, Handler handler) {
  // The old handler is dropped outside the lock, since that runs the program's destructors.
  std::shared_ptr<const Handler> replaced;
  const std::lock_guard lock(mutex_);
  replaced = customer.SetHandler(event, std::move(handler));
  Release(customer);
}

void CustomerRouter::Release(CustomerImpl& customer) {
  const auto held = held_.find(customer.address());
  if (held == held_.end()) return;
  std::erase_if(held->second.requests, [&](const Request& request) {
    return customer.TakeRequest(request.packet, request.receipt);
  });
  if (held->second.requests.empty()) held_.erase(held);
}

void CustomerRouter::Deliver(Address to, Packet packet, Receipt receipt) {
  const std::lock_guard lock(mutex_);
  const auto found = customers_.find(to);
  CustomerImpl* customer = found != customers_.end() ? found->second.get() : nullptr;
  if (!packet.is_request) {
    if (customer != nullptr) customer->TakeResponse(std::move(packet));
  } else if (customer == nullptr || !customer->TakeRequest(packet, receipt)) {
    held_[to].requests.push_back({std::move(packet), std::move(receipt)});
  }
}

bool CustomerRouter::IsWaiting(Address address) const {
  const std::lock_guard lock(mutex_);
  const auto found = customers_.find(address);
  return found != customers_.end() && found->second->is_waiting();
}

void CustomerRouter::SetState(const absl::Status& state) {
  {
    const std::lock_guard lock(mutex_);
    state_ = state;
    held_.clear();
  }
  for (const auto& customer : customers()) customer->SetState(state);
}

void CustomerRouter::StopAwaitingCallbacks() {
  for (const auto& customer : customers()) customer->StopAwaitingCallbacks();
}

bool CustomerRouter::IsAwaiting() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(customers_,
                             [](const auto& each) { return each.second->IsAwaiting(); });
}

std::optional<Failure> CustomerRouter::Check(const Directory& directory, Duration timeout,
                                             Instant now) {
  const std::lock_guard lock(mutex_);
  for (const auto& [address, customer] : customers_) {
    if (const auto held = held_.find(address); held != held_.end())
      AnswerByDefault(*customer, held->second, now);
    if (std::optional<Failure> stall = customer->Check(directory, timeout, now)) return stall;
  }
  for (auto& [address, held] : held_) {
    const Packet& request = held.requests.front().packet;
    const bool has_customer = customers_.contains(address);
    if (has_customer && IsSimple(request)) continue;
    if (!held.timer) held.timer.emplace(now);
    // This gives up before the requester does, since only this end knows the cause.
    const auto action = held.timer->Check(now, timeout / 2, ProgressTimer::kQuietInTraining);
    if (action == ProgressTimer::Action::kKeepWaiting) continue;
    const std::string message = absl::StrFormat(
        "a %s from %s has waited %s at %s for %s, which %s. Make it there, or raise "
        "KVSTORE_TIMEOUT.",
        NameOf(request.kind), NameOfNode(request.peer), FormatSeconds(held.timer->waited(now)),
        NameOfNode(directory.self()), address.ToString(),
        has_customer ? "has no KVServer's request handle" : "does not exist");
    if (action == ProgressTimer::Action::kGiveUp)
      return Failure{absl::DeadlineExceededError(message), Culprit(directory.self())};
    LOG(WARNING) << message;
  }
  return std::nullopt;
}

void CustomerRouter::AnswerByDefault(CustomerImpl& customer, Held& held, Instant now) {
  if (std::ranges::none_of(held.requests, IsSimple, &Request::packet)) return;
  if (!held.unhandled_since) held.unhandled_since = now;
  if (now - *held.unhandled_since < kTimeToSetHandle) return;
  customer.SetHandler(Event::kSimpleRequest, [this](Packet packet) {
    packet.is_request = false;
    packet.vals.clear();
    respond_(packet);
  });
  Release(customer);
}

}  // namespace kvstore::pslite
