#include "compat/ps/customer_impl.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"

namespace kvstore::pslite {
namespace {

// A timestamp is the low bits of a request's number.
constexpr std::uint64_t kTimestampMask = std::numeric_limits<int>::max();

thread_local CustomerImpl* this_threads_customer = nullptr;

}  // namespace

std::string Address::ToString() const {
  return absl::StrFormat("app %d, customer %d", app_id, customer_id);
}

const char* NameOf(Packet::Kind kind) {
  constexpr std::array kNames = {"Request", "Push", "Pull", "PushPull"};
  return kNames.at(static_cast<std::size_t>(kind));
}

CustomerImpl::Waiting::Waiting() {
  if (this_threads_customer != nullptr) this_threads_customer->waiting_ = true;
}

CustomerImpl::Waiting::~Waiting() {
  if (this_threads_customer != nullptr) this_threads_customer->waiting_ = false;
}

std::shared_ptr<CustomerImpl> CustomerImpl::Make(Address address, std::uint64_t first_number,
                                                 Reporter report) {
  auto customer = std::make_shared<CustomerImpl>(address, first_number, std::move(report));
  customer->thread_ = ThisMachine().Spawn([customer] { customer->Run(); });
  return customer;
}

CustomerImpl::CustomerImpl(Address address, std::uint64_t first_number, Reporter report)
    : address_(address),
      first_number_(first_number),
      report_(std::move(report)),
      next_number_(first_number) {}

bool CustomerImpl::OnAnyCustomerThread() { return this_threads_customer != nullptr; }

std::uint64_t CustomerImpl::next_number() const {
  const std::lock_guard lock(mutex_);
  return next_number_;
}

std::shared_ptr<const Handler> CustomerImpl::SetHandler(Event event, Handler handler) {
  auto shared = std::make_shared<const Handler>(std::move(handler));
  const std::lock_guard lock(mutex_);
  return std::exchange(handlers_[event], std::move(shared));
}

bool CustomerImpl::TakeRequest(const Packet& request, const Receipt& receipt) {
  const std::lock_guard lock(mutex_);
  const auto handler = handlers_.find(request.kind == Packet::Kind::kSimple ? Event::kSimpleRequest
                                                                            : Event::kKVRequest);
  if (handler == handlers_.end()) return false;
  Enqueue(request.priority, {handler->second, request, receipt});
  return true;
}

void CustomerImpl::TakeResponse(Packet response) {
  const std::lock_guard lock(mutex_);
  const std::optional<std::uint64_t> number = NumberOf(response.timestamp);
  if (!number || !state_.ok()) return;
  response.timestamp = TimestampOf(*number);
  // The response handle gets even a second response to one request, as in ps-lite.
  if (const auto handler = handlers_.find(Event::kSimpleResponse);
      handler != handlers_.end() && response.kind == Packet::Kind::kSimple) {
    Enqueue(0, {handler->second, response});
  }

  const auto found = requests_.find(*number);
  if (found == requests_.end()) return;
  Request& request = found->second;
  const auto sender = std::ranges::find(request.missing, response.peer);
  if (sender == request.missing.end()) return;
  request.missing.erase(sender);
  progressed_ |= *number <= timed_;
  if (request.finish) request.responses.push_back(std::move(response));
  if (!request.missing.empty()) return;
  // The thread need not wake if this request has no callback and no earlier task is unfinished.
  if (!request.finish && tasks_done_ == tasks_made_) return Complete(*number);
  Enqueue(0, {.number = *number});
}

absl::StatusOr<CustomerImpl::Ticket> CustomerImpl::Expect(Packet::Kind kind, std::vector<int> from,
                                                          Finisher finish, bool has_callback) {
  const std::lock_guard lock(mutex_);
  KV_RETURN_IF_ERROR(state_);
  const std::uint64_t number = next_number_++;
  if (!from.empty()) {
    const bool has_handle =
        kind == Packet::Kind::kSimple && handlers_.contains(Event::kSimpleResponse);
    if (has_callback || has_handle) awaited_.insert(number);
    requests_.emplace(number, Request{kind, std::move(from), {}, std::move(finish)});
  }
  return Ticket{TimestampOf(number), static_cast<int>(number & kTimestampMask)};
}

absl::Status CustomerImpl::Wait(int timestamp) {
  std::shared_ptr<Completion> done;
  {
    const std::lock_guard lock(mutex_);
    const std::optional<std::uint64_t> number = NumberOf(first_number_ + timestamp);
    if (timestamp < 0 || !number) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s has made no request with the timestamp %d. Wait on the app that returned it.",
          address_.ToString(), timestamp));
    }
    const auto found = requests_.find(*number);
    if (found == requests_.end()) return absl::OkStatus();
    done = found->second.done;
    if (done->done()) return done->status();
    if (this_threads_customer == this) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "a handler or callback cannot wait for its own app's %s, because it runs on the thread "
          "that would finish that. Use a callback, another app or another thread.",
          Describe(*number)));
    }
    found->second.waited_for = true;
    awaited_.insert(*number);
  }
  const Waiting waiting;
  return done->Wait();
}

void CustomerImpl::SetState(const absl::Status& state) {
  std::map<Turn, Task> dropped;
  const std::lock_guard lock(mutex_);
  state_ = state;
  if (state.ok()) return;
  dropped.swap(queue_);
  tasks_done_ += dropped.size();
  task_done_.notify_all();
  awaited_.clear();
  for (auto& [number, request] : requests_) {
    request.missing.clear();
    if (!request.finishing && !request.done->done()) request.done->Finish(state);
  }
}

void CustomerImpl::StopAwaitingCallbacks() {
  const std::lock_guard lock(mutex_);
  std::erase_if(awaited_, [&](std::uint64_t number) { return !requests_.at(number).waited_for; });
}

bool CustomerImpl::IsAwaiting() const {
  const std::lock_guard lock(mutex_);
  return !awaited_.empty();
}

std::optional<Failure> CustomerImpl::Check(const Directory& directory, Duration timeout,
                                           Instant now) {
  const std::lock_guard lock(mutex_);
  if (awaited_.empty()) return std::nullopt;
  const std::uint64_t number = *awaited_.begin();
  if (std::exchange(progressed_, false) || timed_ != number) timer_.NoteProgress(now);
  timed_ = number;

  const std::vector<int>& missing = requests_.at(number).missing;
  const auto subject = [&] { return NameOfNode(directory.self()) + "'s " + Describe(number); };
  for (const int process : missing) {
    if (!directory.HasLeft(process)) continue;
    return Failure{absl::FailedPreconditionError(absl::StrFormat(
                       "%s can never finish: %s has called Finalize without responding. Make it "
                       "respond first, or have every node call Finalize with do_barrier.",
                       subject(), directory.Describe(process))),
                   Culprit(process)};
  }
  const auto action = timer_.Check(now, timeout, ProgressTimer::kQuietInTraining);
  if (action == ProgressTimer::Action::kKeepWaiting) return std::nullopt;
  const std::string waited = FormatSeconds(timer_.waited(now));
  const std::string message =
      missing.empty() ? absl::StrFormat(
                            "%s has had its responses for %s, but a handler or callback of that "
                            "app has not returned. Look at it, or raise KVSTORE_TIMEOUT.",
                            subject(), waited)
                      : absl::StrFormat(
                            "%s has waited %s for a response from %s. Make the handler there call "
                            "Response for every request, look for a worker that it waits for, or "
                            "raise KVSTORE_TIMEOUT.",
                            subject(), waited, NameOfNodes(missing));
  LOG_IF(WARNING, action == ProgressTimer::Action::kWarn) << message;
  if (action == ProgressTimer::Action::kWarn) return std::nullopt;
  return Failure{absl::DeadlineExceededError(message),
                 Culprit(missing.empty() ? directory.self() : missing.front())};
}

bool CustomerImpl::Drain(Duration limit) {
  if (this_threads_customer == this) return true;
  std::unique_lock lock(mutex_);
  for (const std::uint64_t goal = tasks_made_; tasks_done_ < goal;) {
    const std::uint64_t before = tasks_done_;
    if (!task_done_.wait_for(lock, limit, [&] { return tasks_done_ != before; })) return false;
  }
  return true;
}

bool CustomerImpl::Stop(Duration limit) {
  std::map<Turn, Task> dropped;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    // A handler is deleting its own app, which the queued tasks would need.
    if (this_threads_customer == this) dropped.swap(queue_);
    tasks_done_ += dropped.size();
    task_made_.notify_one();
  }
  if (this_threads_customer == this) return true;
  if (!Drain(limit)) return false;
  thread_->Join();
  return true;
}

void CustomerImpl::Run() {
  this_threads_customer = this;
  std::unique_lock lock(mutex_);
  while (true) {
    task_made_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    auto next = queue_.extract(queue_.begin());
    lock.unlock();
    next.mapped().handler ? Handle(next.mapped()) : Finish(next.mapped().number);
    next = {};
    lock.lock();
    ++tasks_done_;
    task_done_.notify_all();
  }
}

void CustomerImpl::Handle(const Task& task) {
  const Packet& packet = task.packet;
  const absl::Status thrown = Catching([&] { (*task.handler)(packet); });
  if (thrown.ok()) return;
  report_(WithContext(
      thrown, absl::StrFormat("the handler of app %d threw at a %s from %s", address_.app_id,
                              packet.is_request ? NameOf(packet.kind) : "response",
                              NameOfNode(packet.peer))));
}

void CustomerImpl::Finish(std::uint64_t number) {
  std::unique_lock lock(mutex_);
  Request& request = requests_.at(number);
  if (request.done->done()) return;
  request.finishing = true;
  lock.unlock();
  const absl::Status thrown = Catching([&] {
    const Finisher finish = std::exchange(request.finish, nullptr);
    if (finish) finish(std::exchange(request.responses, {}));
  });
  lock.lock();
  if (thrown.ok()) return Complete(number);
  // The request stays unfinished, and fails when the job's failure arrives.
  request.finishing = false;
  if (!state_.ok()) request.done->Finish(state_);
  const std::string call = Describe(number);
  lock.unlock();
  report_(WithContext(thrown, call + " failed"));
}

void CustomerImpl::Enqueue(int priority, Task task) {
  queue_.emplace(Turn(-std::int64_t{priority}, tasks_made_++), std::move(task));
  task_made_.notify_one();
}

void CustomerImpl::Complete(std::uint64_t number) {
  awaited_.erase(number);
  requests_.extract(number).mapped().done->Finish(absl::OkStatus());
}

// Finds the newest request whose number has these low bits.
std::optional<std::uint64_t> CustomerImpl::NumberOf(std::uint64_t wire_timestamp) const {
  const std::uint64_t age = (next_number_ - 1 - wire_timestamp) & kTimestampMask;
  if (age >= next_number_ - first_number_) return std::nullopt;
  return next_number_ - 1 - age;
}

int CustomerImpl::TimestampOf(std::uint64_t number) const {
  return static_cast<int>((number - first_number_) & kTimestampMask);
}

std::string CustomerImpl::Describe(std::uint64_t number) const {
  return absl::StrFormat("%s (%s, timestamp %d)", NameOf(requests_.at(number).kind),
                         address_.ToString(), TimestampOf(number));
}

}  // namespace kvstore::pslite
