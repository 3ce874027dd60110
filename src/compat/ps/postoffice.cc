// What the headers in include/ps declare, and the one state behind ps-lite's global functions.
// Statuses become exceptions here.

#include "ps/internal/postoffice.h"

#include <array>
#include <list>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "compat/ps/session.h"
#include "glog/logging.h"

namespace ps {
namespace {

namespace impl = kvstore::pslite;
using impl::Session;
using kvstore::Role;

// The settings from one reading of the variables, and what has been derived from them.
struct View {
  impl::Settings settings;
  std::map<int, std::vector<int>> node_ids;
  // By the largest key.
  std::map<std::uint64_t, std::vector<Range>> key_ranges;
  // Set once a job has started with these settings.
  std::optional<Node> self;
};

void ReportThrown(const absl::Status& thrown);
void Respond(const shim::Packet& response);

struct Process {
  impl::CustomerRouter router{ReportThrown, Respond};

  std::mutex mutex;
  std::shared_ptr<Session> session;
  // Calls of Start that wait to be admitted.
  int joining = 0;
  Postoffice::Callback exit_callback;
  // Old views are kept, because programs hold references into them.
  std::list<View> views;
  View* view = nullptr;
};

// Never destroyed, since its threads and the program's apps may outlive main.
Process& ThisProcess() {
  static Process& process = *new Process;
  return process;
}

[[noreturn]] void Throw(const absl::Status& status) {
  throw dmlc::Error(std::string(status.message()));
}

// Needs the process's lock.
View& CurrentView() {
  Process& process = ThisProcess();
  if (process.view == nullptr) {
    absl::StatusOr<impl::Settings> settings = impl::ReadSettings();
    if (!settings.ok()) Throw(settings.status());
    process.view = &process.views.emplace_back(View{.settings = *std::move(settings)});
  }
  return *process.view;
}

const kvstore::Config& Job() {
  const std::lock_guard lock(ThisProcess().mutex);
  return CurrentView().settings.job;
}

// Null unless a job has started here, and has not been left.
std::shared_ptr<Session> FindSession() {
  Process& process = ThisProcess();
  const std::lock_guard lock(process.mutex);
  return process.session && process.session->directory() != nullptr ? process.session : nullptr;
}

std::shared_ptr<Session> SessionFor(std::string_view call) {
  if (std::shared_ptr<Session> session = FindSession()) return session;
  shim::Fail(call, " needs a job, and this process is in none. Make the call between ps::Start ",
             "and ps::Finalize.");
}

void Require(const absl::Status& status) {
  if (status.ok()) return;
  // What is thrown on a customer's thread does not reach the program's own.
  const std::shared_ptr<Session> session = FindSession();
  if (session && !impl::CustomerImpl::OnAnyCustomerThread()) session->NoteThrown(status);
  Throw(status);
}

template <typename T>
T Require(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

// Needs the process's lock. A handler may ask for its rank before Start has returned.
void LearnRank() {
  const Process& process = ThisProcess();
  const impl::Directory* directory = process.session ? process.session->directory() : nullptr;
  if (directory == nullptr || process.view->self) return;
  const int id = directory->self();
  const auto [role, rank] = impl::NodeOf(id);
  const kvstore::Endpoint address = *kvstore::Endpoint::Parse(directory->At(id).address());
  process.view->self = {.role = role == Role::kWorker   ? Node::WORKER
                                : role == Role::kServer ? Node::SERVER
                                                        : Node::SCHEDULER,
                        .id = id,
                        .hostname = address.host,
                        .port = address.port};
  setenv("DMLC_RANK", std::to_string(rank).c_str(), /*replace=*/1);
}

absl::Status Join(int customer_id) {
  Process& process = ThisProcess();
  std::unique_lock lock(process.mutex);
  if (!process.session) {
    // The program may have set variables since it first asked.
    process.view = nullptr;
    // Adding a variable moves the whole environment, which must not happen under our threads.
    setenv("DMLC_RANK", "", /*replace=*/0);
    process.session = std::make_shared<Session>(CurrentView().settings, process.router);
  }
  const std::shared_ptr<Session> session = process.session;
  ++process.joining;
  lock.unlock();
  absl::Status joined;
  joined.Update(kvstore::Catching([&] { joined = session->Join(customer_id); }));
  lock.lock();
  if (--process.joining == 0 && session->directory() == nullptr) process.session.reset();
  LearnRank();
  return joined;
}

void EnterBarrier(int customer_id, int group, const std::string& tag) {
  const std::vector<int>& members = Postoffice::Get()->GetNodeIDs(group);
  const std::shared_ptr<Session> session = SessionFor(tag);
  if (members.size() <= 1) return Require(session->health());
  if (const int self = session->directory()->self(); std::ranges::count(members, self) == 0) {
    shim::Fail(impl::NameOfNode(self), " is not of the group of its ", tag,
               ". Call that only on the group's nodes.");
  }
  Require(session->Barrier(customer_id, group, tag));
}

void ReportThrown(const absl::Status& thrown) {
  const std::shared_ptr<Session> session = FindSession();
  LOG_IF(ERROR, !session) << thrown.message();
  if (!session) return;
  const int self = session->directory()->self();
  session->Report(
      {kvstore::WithContext(thrown, "at " + impl::NameOfNode(self)), impl::Culprit(self)});
}

// A response that comes after Finalize is dropped, since its requester has left or has been told.
void Respond(const shim::Packet& response) {
  const std::shared_ptr<Session> session = FindSession();
  if (!session) return;
  if (!session->directory()->Has(response.peer)) {
    shim::Fail("Response: the request's sender, ", response.peer,
               ", is no node. Pass what the handler was given.");
  }
  session->Send(response);
}

}  // namespace

Environment* Environment::Get() {
  static Environment environment;
  return &environment;
}

Environment* Environment::Init(const std::unordered_map<std::string, std::string>& overrides) {
  impl::OverrideVariables(overrides);
  Process& process = ThisProcess();
  const std::lock_guard lock(process.mutex);
  if (!process.session) process.view = nullptr;
  return Get();
}

const char* Environment::find(const char* name) const { return impl::FindVariable(name); }

std::string Node::DebugString() const {
  constexpr std::array kNames = {"server", "worker", "scheduler"};
  return absl::StrFormat("role=%s, id=%d, ip=%s, port=%d, is_recovery=%d", kNames.at(role), id,
                         hostname, port, is_recovery);
}

std::string Node::ShortDebugString() const {
  constexpr std::array kLetters = {'S', 'W', 'H'};
  return absl::StrFormat("%c[%d]", kLetters.at(role), id);
}

const Node& Van::my_node() const {
  Process& process = ThisProcess();
  const std::lock_guard lock(process.mutex);
  LearnRank();
  if (process.view == nullptr || !process.view->self)
    shim::Fail("this process has no rank yet. Ask for it after ps::Start.");
  return *process.view->self;
}

Postoffice* Postoffice::Get() {
  static Postoffice postoffice;
  return &postoffice;
}

Van* Postoffice::van() const {
  static Van van;
  return &van;
}

void Postoffice::Start(int customer_id, const char* /*argv0*/, bool do_barrier) {
  Require(Join(customer_id));
  if (do_barrier) EnterBarrier(customer_id, impl::kEveryone, "Start");
}

void Postoffice::Finalize(int customer_id, bool do_barrier) {
  // Customer 0's Finalize may have ended the session for all customers already.
  const std::shared_ptr<Session> session =
      do_barrier ? SessionFor(impl::kFinalizeTag) : FindSession();
  if (!session || !Require(session->Finalize(customer_id, do_barrier))) return;
  Process& process = ThisProcess();
  std::unique_lock lock(process.mutex);
  process.session.reset();
  const Callback on_exit = std::exchange(process.exit_callback, nullptr);
  lock.unlock();
  if (on_exit) on_exit();
}

void Postoffice::RegisterExitCallback(const Callback& callback) {
  // The old callback is dropped outside the lock, since that runs the program's destructors.
  Callback swapped = callback;
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().exit_callback.swap(swapped);
}

void Postoffice::Barrier(int customer_id, int group) {
  std::vector<const char*> parts;
  for (const auto& [bit, name] : {std::pair{kScheduler, "kScheduler"},
                                  {kServerGroup, "kServerGroup"},
                                  {kWorkerGroup, "kWorkerGroup"}}) {
    if ((group & bit) != 0) parts.push_back(name);
  }
  EnterBarrier(customer_id, group, absl::StrFormat("Barrier(%s)", absl::StrJoin(parts, " + ")));
}

int Postoffice::num_workers() const { return Job().num_workers; }
int Postoffice::num_servers() const { return Job().num_servers; }
bool Postoffice::is_worker() const { return Job().role == Role::kWorker; }
bool Postoffice::is_server() const { return Job().role == Role::kServer; }
bool Postoffice::is_scheduler() const { return Job().role == Role::kScheduler; }

int Postoffice::verbose() const {
  static const int level = GetEnv("PS_VERBOSE", 0);
  return level;
}

const std::vector<int>& Postoffice::GetNodeIDs(int node_or_group) const {
  const std::lock_guard lock(ThisProcess().mutex);
  View& view = CurrentView();
  if (const auto known = view.node_ids.find(node_or_group); known != view.node_ids.end())
    return known->second;
  const kvstore::Config& job = view.settings.job;
  std::optional<std::vector<int>> members = impl::MembersOf(node_or_group, job);
  if (members) return view.node_ids[node_or_group] = *std::move(members);
  shim::Fail(absl::StrFormat(
      "%d is no node or group of this job of %d worker(s) and %d server(s). Use a sum of "
      "kScheduler, kServerGroup and kWorkerGroup, or ServerRankToID or WorkerRankToID.",
      node_or_group, job.num_workers, job.num_servers));
}

const std::vector<Range>& Postoffice::DivideKeys(std::uint64_t max_key) const {
  const std::lock_guard lock(ThisProcess().mutex);
  View& view = CurrentView();
  const auto servers = static_cast<std::uint64_t>(view.settings.job.num_servers);
  std::vector<Range>& ranges = view.key_ranges[max_key];
  for (std::uint64_t rank = ranges.size(); rank < servers; ++rank)
    ranges.emplace_back(max_key / servers * rank, max_key / servers * (rank + 1));
  return ranges;
}

std::vector<int> Postoffice::GetDeadNodes(int /*seconds*/) const {
  if (const std::shared_ptr<Session> session = FindSession()) Require(session->health());
  return {};
}

struct Customer::State {
  std::shared_ptr<impl::CustomerImpl> customer;
};

Customer::Customer(int app_id, int customer_id)
    : app_id_(app_id),
      customer_id_(customer_id),
      state_(new State{Require(ThisProcess().router.Add({app_id, customer_id}))}) {}

Customer::~Customer() { Close(); }

void Customer::SetHandler(shim::Event event, shim::Handler handler) {
  ThisProcess().router.SetHandler(*state_->customer, event, std::move(handler));
}

int Customer::Send(std::vector<shim::Packet> requests, shim::Finisher finish, bool has_callback) {
  const std::shared_ptr<Session> session = SessionFor("a request");
  if (requests.empty()) {
    const int timestamp = Require(state_->customer->Expect({}, {}, nullptr, false)).timestamp;
    if (finish) finish({});
    return timestamp;
  }
  std::vector<int> processes;
  processes.reserve(requests.size());
  for (shim::Packet& request : requests) {
    request.is_request = true;
    request.app_id = app_id_;
    request.customer_id = customer_id_;
    processes.push_back(session->directory()->ProcessOf(request.peer));
    session->AwaitRoom(request);
  }
  const impl::CustomerImpl::Ticket ticket = Require(state_->customer->Expect(
      requests.front().kind, std::move(processes), std::move(finish), has_callback));
  for (shim::Packet& request : requests) {
    request.timestamp = ticket.wire_timestamp;
    session->Send(request);
  }
  return ticket.timestamp;
}

void Customer::WaitRequest(int timestamp) { Require(state_->customer->Wait(timestamp)); }

void Customer::Respond(shim::Packet response) {
  response.app_id = app_id_;
  ps::Respond(response);
}

void Customer::Close() {
  impl::CustomerImpl& customer = *state_->customer;
  if (!ThisProcess().router.Remove(customer)) return;
  const std::shared_ptr<Session> session = FindSession();
  const absl::Status health = session ? session->health() : absl::OkStatus();
  const kvstore::Config config = session ? session->config() : kvstore::Config();
  const kvstore::Duration limit = health.ok() ? config.timeout : config.heartbeat_timeout;
  if (customer.Stop(limit)) return;
  impl::EndProcess(absl::StrFormat(
      "%s cannot be destroyed: a handler or callback of it has not returned for %s. %s",
      customer.address().ToString(), kvstore::FormatSeconds(limit),
      health.ok() ? "Look at it, or raise KVSTORE_TIMEOUT."
                  : absl::StrFormat("The job has failed: %s", health.message())));
}

}  // namespace ps
