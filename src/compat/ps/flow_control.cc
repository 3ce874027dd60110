#include "compat/ps/flow_control.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_format.h"
#include "base/memory_limits.h"
#include "glog/logging.h"

namespace kvstore::pslite {
namespace {

// Roughly the memory that a request's bookkeeping takes at both ends.
constexpr std::uint64_t kRequestOverheadBytes = 1024;

std::uint64_t CostOf(const Packet& request) {
  return kRequestOverheadBytes + request.keys.size() + request.lens.size() + request.vals.size();
}

}  // namespace

void SendWindows::AwaitRoom(const Route& route) {
  const bool in_handler = CustomerImpl::OnAnyCustomerThread();
  std::unique_lock lock(mutex_);
  Window& window = windows_[route];
  const auto has_room = [&] {
    const std::uint64_t size = window_bytes_ + (in_handler ? window.overdraft : 0);
    return closed_ || window.sent - window.handled < size + window.last_cost;
  };
  if (has_room()) return;
  const CustomerImpl::Waiting waiting;
  ++window.waiters;
  window.waiting_handlers += in_handler ? 1 : 0;
  room_made_.wait(lock, has_room);
  --window.waiters;
  window.waiting_handlers -= in_handler ? 1 : 0;
}

void SendWindows::Charge(const Packet& request) {
  const std::lock_guard lock(mutex_);
  Window& window = windows_[RouteOf(request)];
  window.last_cost = CostOf(request);
  window.sent += window.last_cost;
}

void SendWindows::OnCredit(const Route& route, std::uint64_t handled) {
  const std::lock_guard lock(mutex_);
  const auto found = windows_.find(route);
  if (found == windows_.end()) return;
  Window& window = found->second;
  window.handled = std::clamp(handled, window.handled, window.sent);
  NoteProgress(window);
}

void SendWindows::CreditAll(const Directory& directory, int process) {
  const std::lock_guard lock(mutex_);
  for (auto& [route, window] : windows_) {
    if (directory.ProcessOf(route.recipient) != process) continue;
    window.handled = window.sent;
    NoteProgress(window);
  }
}

void SendWindows::NoteProgress(Window& window) {
  window.progressed = true;
  window.stalled = false;
  window.first_probe.reset();
  if (window.waiters > 0) room_made_.notify_all();
}

void SendWindows::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  room_made_.notify_all();
}

bool SendWindows::HasWaiters() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(windows_, [](const auto& each) { return each.second.waiters > 0; });
}

std::optional<Failure> SendWindows::Check(const Directory& directory, Duration timeout,
                                          Instant now) {
  const std::lock_guard lock(mutex_);
  for (auto& [route, window] : windows_) {
    if (std::exchange(window.progressed, false) || window.waiters == 0)
      window.timer.NoteProgress(now);
    const auto action = window.timer.Check(now, timeout, ProgressTimer::kQuietInTraining);
    if (action == ProgressTimer::Action::kKeepWaiting) continue;
    const std::string message = absl::StrFormat(
        "%s has waited %s to send a request (%s), because %s handles none of the %s that it has "
        "been sent. Look at the handler there, or raise KVSTORE_TIMEOUT or KVSTORE_QUEUE_BYTES.",
        NameOfNode(directory.self()), FormatSeconds(window.timer.waited(now)),
        Address{route.app_id, route.customer_id}.ToString(), NameOfNode(route.recipient),
        FormatMebibytes(static_cast<std::int64_t>(window.sent - window.handled)));
    if (action == ProgressTimer::Action::kGiveUp)
      return Failure{absl::DeadlineExceededError(message), Culprit(route.recipient)};
    LOG(WARNING) << message;
  }
  return std::nullopt;
}

std::vector<FlowNotice> SendWindows::MakeProbes(int self) {
  const std::lock_guard lock(mutex_);
  std::vector<FlowNotice> probes;
  for (auto& [route, window] : windows_) {
    const bool waits = window.waiting_handlers > 0;
    if (!std::exchange(window.stalled, waits) || !waits) continue;
    probes.push_back({.number = ++probes_made_, .route = route, .prober = self});
    if (!window.first_probe) window.first_probe = probes_made_;
  }
  return probes;
}

// Nodes pass on only a prober's newest probe, so the one that returns may have started on another
// route than the circle's. Every window stalled since that probe is widened.
void SendWindows::OnProbeReturned(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  for (auto& [route, window] : windows_) {
    if (!window.first_probe || number < *window.first_probe || window.waiting_handlers == 0)
      continue;
    window.overdraft = 2 * (window.sent - window.handled) - window_bytes_;
    NoteProgress(window);
  }
}

std::vector<Route> SendWindows::routes() const {
  const std::lock_guard lock(mutex_);
  const auto all = std::views::keys(windows_);
  return {all.begin(), all.end()};
}

Credits::Credits(std::uint64_t window_bytes, std::function<void()> on_due)
    : step_(std::max<std::uint64_t>(window_bytes / 8, 1)), on_due_(std::move(on_due)) {}

Receipt Credits::Receive(int process, const Packet& request) {
  std::shared_ptr<Account>& account = accounts_[{process, RouteOf(request)}];
  if (!account) account = std::make_shared<Account>(step_, on_due_);
  return {nullptr, [account, cost = CostOf(request)](const void*) {
            const std::uint64_t before = account->handled.fetch_add(cost);
            if (before / account->step != (before + cost) / account->step) account->on_due();
          }};
}

std::vector<std::pair<int, FlowNotice>> Credits::Take() {
  std::vector<std::pair<int, FlowNotice>> credits;
  for (const auto& [from, account] : accounts_) {
    const std::uint64_t handled = account->handled;
    if (std::exchange(account->told, handled) != handled)
      credits.emplace_back(from.first, FlowNotice{.number = handled, .route = from.second});
  }
  return credits;
}

}  // namespace kvstore::pslite
