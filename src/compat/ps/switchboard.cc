#include "compat/ps/switchboard.h"

#include <algorithm>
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

Switchboard::Switchboard(Desk::Reporter report, std::function<void(const Packet&)> respond)
    : report_(std::move(report)), respond_(std::move(respond)) {}

absl::StatusOr<std::shared_ptr<Desk>> Switchboard::Add(Address address) {
  const std::lock_guard lock(mutex_);
  if (desks_.contains(address)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("this process already has %s. Give each app its own app_id or customer_id.",
                        address.ToString()));
  }
  std::shared_ptr<Desk> desk;
  KV_RETURN_IF_ERROR(
      Catching([&] { desk = Desk::Make(address, next_numbers_[address], report_); }));
  desk->SetState(state_);
  return desks_[address] = desk;
}

bool Switchboard::Remove(const Desk& desk) {
  const std::lock_guard lock(mutex_);
  const auto found = desks_.find(desk.address());
  if (found == desks_.end() || found->second.get() != &desk) return false;
  next_numbers_[desk.address()] = desk.next_number();
  desks_.erase(found);
  return true;
}

std::vector<std::shared_ptr<Desk>> Switchboard::desks() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Desk>> all;
  all.reserve(desks_.size());
  for (const auto& [address, desk] : desks_) all.push_back(desk);
  return all;
}

void Switchboard::SetHandler(Desk& desk, Event event, Handler handler) {
  // Dropped after the lock, since the program's destructors run then.
  std::shared_ptr<const Handler> replaced;
  const std::lock_guard lock(mutex_);
  replaced = desk.SetHandler(event, std::move(handler));
  Release(desk);
}

void Switchboard::Release(Desk& desk) {
  const auto held = held_.find(desk.address());
  if (held == held_.end()) return;
  std::erase_if(held->second.requests, [&](const Request& request) {
    return desk.TakeRequest(request.packet, request.receipt);
  });
  if (held->second.requests.empty()) held_.erase(held);
}

void Switchboard::Deliver(Address to, Packet packet, Receipt receipt) {
  const std::lock_guard lock(mutex_);
  const auto found = desks_.find(to);
  Desk* desk = found != desks_.end() ? found->second.get() : nullptr;
  if (!packet.is_request) {
    if (desk != nullptr) desk->TakeResponse(std::move(packet));
  } else if (desk == nullptr || !desk->TakeRequest(packet, receipt)) {
    held_[to].requests.push_back({std::move(packet), std::move(receipt)});
  }
}

bool Switchboard::IsWaiting(Address address) const {
  const std::lock_guard lock(mutex_);
  const auto found = desks_.find(address);
  return found != desks_.end() && found->second->is_waiting();
}

void Switchboard::SetState(const absl::Status& state) {
  {
    const std::lock_guard lock(mutex_);
    state_ = state;
    held_.clear();
  }
  for (const auto& desk : desks()) desk->SetState(state);
}

void Switchboard::StopAwaitingCallbacks() {
  for (const auto& desk : desks()) desk->StopAwaitingCallbacks();
}

bool Switchboard::IsAwaiting() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(desks_, [](const auto& each) { return each.second->IsAwaiting(); });
}

std::optional<Failure> Switchboard::Check(const Directory& directory, Duration timeout,
                                          Instant now) {
  const std::lock_guard lock(mutex_);
  for (const auto& [address, desk] : desks_) {
    if (const auto held = held_.find(address); held != held_.end())
      AnswerByDefault(*desk, held->second, now);
    if (std::optional<Failure> stall = desk->Check(directory, timeout, now)) return stall;
  }
  for (auto& [address, held] : held_) {
    const Packet& request = held.requests.front().packet;
    const bool has_desk = desks_.contains(address);
    if (has_desk && IsSimple(request)) continue;
    if (!held.timer) held.timer.emplace(now);
    // Sooner than the requester gives up, since it cannot know the cause.
    const ProgressTimer::Action verdict =
        held.timer->Check(now, timeout / 2, ProgressTimer::kQuietInTraining);
    if (verdict == ProgressTimer::Action::kKeepWaiting) continue;
    const std::string message = absl::StrFormat(
        "a %s from %s has waited %s at %s for %s, which %s. Make it there, or raise "
        "KVSTORE_TIMEOUT.",
        NameOf(request.kind), NameOfNode(request.peer), FormatSeconds(held.timer->waited(now)),
        NameOfNode(directory.self()), address.ToString(),
        has_desk ? "has no KVServer's request handle" : "does not exist");
    if (verdict == ProgressTimer::Action::kGiveUp)
      return Failure{absl::DeadlineExceededError(message), Culprit(directory.self())};
    LOG(WARNING) << message;
  }
  return std::nullopt;
}

void Switchboard::AnswerByDefault(Desk& desk, Held& held, Instant now) {
  if (std::ranges::none_of(held.requests, IsSimple, &Request::packet)) return;
  if (!held.unhandled_since) held.unhandled_since = now;
  if (now - *held.unhandled_since < kTimeToSetHandle) return;
  desk.SetHandler(Event::kSimpleRequest, [this](Packet packet) {
    packet.is_request = false;
    packet.vals.clear();
    respond_(packet);
  });
  Release(desk);
}

}  // namespace kvstore::pslite
