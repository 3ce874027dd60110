#include "protocol/crowd.h"

#include <algorithm>
#include <ctime>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "glog/logging.h"
#include "node/ticker.h"
#include "protocol/frame.h"
#include "scheduler/coordinator.h"
#include "scheduler/layout.h"

namespace kvstore {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPhase = 1s;
constexpr Duration kLatency = 100us;
// Nodes that do one thing do it one after the other, over this time.
constexpr Duration kSpread = 200ms;
constexpr std::int64_t kLargeCount = 1'000'000'000'000;
constexpr std::uint64_t kFirstTerm = 1'800'000'000'000'000;

Duration CpuTime() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

proto::Control Parse(const std::string& header) {
  const std::string_view content = ParseFrame(header).value_or(Frame{}).content;
  proto::Control message;
  CHECK(message.ParseFromArray(content.data(), static_cast<int>(content.size())));
  return message;
}

// Says to the scheduler what a SchedulerClient would.
struct Node {
  Role role = Role::kWorker;
  int rank = 0;
  std::uint64_t incarnation = 0;
  Peer peer;
  bool alive = true;
  MapVersion map;
  std::uint32_t barriers = 0;
  proto::Heartbeat map_ack;
};

class Crowd {
 public:
  Crowd(int workers, int servers)
      : config_{.num_workers = workers,
                .num_servers = servers,
                .on_worker_death = WorkerPolicy::kShrink} {}

  std::vector<Phase> Run();

 private:
  using Action = std::function<void(Node&)>;

  // Lets what has been planned happen.
  void Play(const std::string& name, const std::function<bool()>& succeeded);
  void Spread(const std::vector<Node*>& nodes, const Action& action, Duration after = {});
  void Turn();
  void Hear(Node& node, const proto::Control& message);
  void Adopt(Node& node, const proto::JobMap& map);

  Node* Launch(Role role, int rank);
  std::vector<Node*> Living(std::optional<Role> role = std::nullopt);
  void Send(const Node& node, const proto::Control& message);
  void SayHello(Node& node);
  void Beat(const Node& node);
  void EnterBarrier(const Node& node, proto::BarrierRequest::Kind kind);
  void Kill(Node& node);
  void Close(Node& worker);
  void PlayDeaths(Role role, int count, const std::string& death, const std::string& replacement);
  // Whether all have one map, which lists just the living and has every copy in its place.
  bool AtRest();

  const Config config_;
  Instant now_;
  std::optional<Coordinator> coordinator_;
  Ticker ticker_;
  // By connection.
  std::map<Van::Connection, Node> nodes_;
  std::multimap<Instant, std::function<void()>> planned_;
  std::vector<std::pair<Peer, std::string>> inbox_;
  proto::JobMap newest_;
  // What a returning node adds to its hello.
  std::string memory_;
  proto::Barrier last_barrier_;
  std::vector<std::uint64_t> departed_;
  bool may_exit_ = false;
  Phase phase_;
  std::vector<Phase> phases_;
};

std::vector<Phase> Crowd::Run() {
  const auto at_rest = [&] { return AtRest(); };
  const auto all_met = [&](std::uint32_t barriers) {
    return std::ranges::all_of(Living(Role::kWorker),
                               [&](const Node* node) { return node->barriers == barriers; });
  };
  const auto say_hello = [&](Node& node) { SayHello(node); };

  coordinator_.emplace(config_, /*job_id=*/42, kFirstTerm, now_);
  for (int rank = 0; rank < config_.num_servers; ++rank) Launch(Role::kServer, rank);
  for (int rank = 0; rank < config_.num_workers; ++rank) Launch(Role::kWorker, rank);
  Spread(Living(), say_hello);
  Play("start-up", at_rest);

  for (const Duration after : {0ms, 500ms})
    Spread(Living(), [&](Node& node) { Beat(node); }, after);
  Play("heartbeats, 1 s", at_rest);

  Spread(Living(Role::kWorker),
         [&](Node& node) { EnterBarrier(node, proto::BarrierRequest::WHOLE); });
  Play("Barrier", [&] { return all_met(1); });
  Spread(Living(Role::kWorker),
         [&](Node& node) { EnterBarrier(node, proto::BarrierRequest::OPEN); });
  Spread(
      Living(Role::kWorker), [&](Node& node) { EnterBarrier(node, proto::BarrierRequest::CLOSE); },
      500ms);
  Play("Allreduce", [&] { return all_met(3) && last_barrier_.completed_calls() == 2; });

  PlayDeaths(Role::kServer, 1, "a server dies", "its replacement");
  PlayDeaths(Role::kWorker, 1, "a worker dies", "its replacement");
  PlayDeaths(Role::kWorker, (config_.num_workers + 9) / 10, "10% of workers die",
             "their replacements");

  proto::Control memory;
  *memory.mutable_hello()->mutable_memory()->mutable_map() = newest_;
  *memory.mutable_hello()->mutable_memory()->add_barriers() = last_barrier_;
  memory_ = memory.SerializeAsString();
  coordinator_.emplace(config_, /*job_id=*/43, kFirstTerm + 1, now_);
  Spread(Living(), say_hello);
  Play("scheduler restart", [&] { return AtRest() && newest_.version().term() > kFirstTerm; });

  Spread(Living(Role::kWorker), [&](Node& node) { Close(node); });
  // A server reports the goodbyes of each tick.
  for (Duration after{}; after <= kSpread; after += Ticker::kPeriod) {
    planned_.emplace(now_ + after, [&] {
      for (Node* server : Living(Role::kServer)) {
        server->map_ack.mutable_departed()->Assign(departed_.begin(), departed_.end());
        Beat(*server);
      }
    });
  }
  Play("shutdown", [&] {
    const std::optional<Failure>& outcome = coordinator_->outcome();
    return may_exit_ && outcome && outcome->status.ok() && Living().empty();
  });
  return phases_;
}

void Crowd::PlayDeaths(Role role, int count, const std::string& death,
                       const std::string& replacement) {
  std::vector<Node*> nodes = Living(role);
  nodes.resize(count);
  Spread(nodes, [&](Node& node) { Kill(node); });
  Play(death, [&] { return AtRest(); });
  for (Node*& node : nodes) node = Launch(role, node->rank);
  Spread(nodes, [&](Node& node) { SayHello(node); });
  Play(replacement, [&] { return AtRest(); });
}

void Crowd::Play(const std::string& name, const std::function<bool()>& succeeded) {
  phase_ = {.name = name};
  for (const Instant end = now_ + kPhase; now_ < end; now_ += kLatency) {
    while (!planned_.empty() && planned_.begin()->first <= now_)
      planned_.extract(planned_.begin()).mapped()();
    Turn();
  }
  phase_.succeeded = succeeded();
  phase_.map_bytes = static_cast<std::int64_t>(newest_.ByteSizeLong());
  phases_.push_back(phase_);
  for (const Node* node : Living()) Beat(*node);
  Turn();
}

void Crowd::Spread(const std::vector<Node*>& nodes, const Action& action, Duration after) {
  for (int i = 0; i < std::ssize(nodes); ++i) {
    planned_.emplace(now_ + after + kSpread * i / std::ssize(nodes),
                     [action, node = nodes[i]] { action(*node); });
  }
}

// Carries out the coordinator's effects, as SchedulerLoop does.
void Crowd::Turn() {
  const bool tick = ticker_.Due(now_) || now_ >= coordinator_->next_deadline();
  if (!tick && inbox_.empty()) return;
  std::vector<std::pair<Peer, std::string>> sent;
  const Duration began = CpuTime();
  for (const auto& [peer, header] : inbox_) {
    const absl::Status taken = coordinator_->OnMessage(peer, Parse(header), now_);
    CHECK(taken.ok()) << taken;
  }
  if (tick) coordinator_->OnTick(now_);
  for (const Envelope& envelope : coordinator_->TakeEffects().messages)
    sent.emplace_back(envelope.to, envelope.Encoded().header);
  may_exit_ = coordinator_->MayExit(now_);
  phase_.cpu += CpuTime() - began;
  inbox_.clear();

  // Many nodes get the same bytes, which are parsed once.
  proto::Control message;
  const std::string* parsed = nullptr;
  for (const auto& [peer, header] : sent) {
    ++phase_.out.messages;
    phase_.out.bytes += std::ssize(header);
    if (parsed == nullptr || *parsed != header) message = Parse(header);
    parsed = &header;
    if (Node& node = nodes_.at(peer.connection); node.alive) Hear(node, message);
  }
}

void Crowd::Hear(Node& node, const proto::Control& message) {
  CHECK(!message.has_error()) << message.error().message();
  if (message.has_map()) {
    Adopt(node, message.map());
  } else if (message.has_welcome()) {
    Adopt(node, message.welcome().map());
  } else if (message.has_barrier()) {
    last_barrier_ = message.barrier();
    node.barriers = last_barrier_.epoch() + 1;
  } else if (message.has_job_done() || message.reply_to() != 0) {
    Kill(node);
  }
}

void Crowd::Adopt(Node& node, const proto::JobMap& map) {
  node.map = FromProto(map.version());
  if (node.map > FromProto(newest_.version())) {
    newest_ = map;
    ++phase_.maps;
  }
  if (node.role != Role::kServer) return;
  *node.map_ack.mutable_adopted() = map.version();
  Beat(node);
  *node.map_ack.mutable_settled() = map.version();
  Beat(node);
}

Node* Crowd::Launch(Role role, int rank) {
  const Van::Connection connection = nodes_.size() + 1;
  return &(nodes_[connection] = {role, rank, connection * 0x9e3779b97f4a7c15, {0, connection}});
}

std::vector<Node*> Crowd::Living(std::optional<Role> role) {
  std::vector<Node*> living;
  for (auto& [connection, node] : nodes_) {
    if (node.alive && node.role == role.value_or(node.role)) living.push_back(&node);
  }
  return living;
}

void Crowd::Send(const Node& node, const proto::Control& message) {
  std::string header = Encode(message).header;
  if (message.has_hello()) header += memory_;
  ++phase_.in.messages;
  phase_.in.bytes += std::ssize(header);
  inbox_.emplace_back(node.peer, std::move(header));
}

void Crowd::SayHello(Node& node) {
  proto::Control request;
  request.set_request_id(1);
  proto::Hello& hello = *request.mutable_hello();
  hello.set_role(static_cast<std::uint32_t>(node.role));
  hello.set_rank(node.rank);
  hello.set_num_workers(config_.num_workers);
  hello.set_num_servers(config_.num_servers);
  hello.set_van(config_.van);
  *hello.mutable_map_ack() = node.map_ack;
  proto::Node& self = *hello.mutable_node();
  self.set_host(absl::StrFormat("train-%s-%04d", NameOf(node.role), node.rank));
  self.set_pid(100'000 + node.rank);
  self.set_incarnation(node.incarnation);
  if (node.role == Role::kServer) {
    self.set_address(absl::StrFormat("10.0.%d.%d:40000", node.rank / 256, node.rank % 256));
    self.set_shm_address(std::string(32, 'f'));
    self.add_memory()->set_bytes(std::uint64_t{256} << 30);
  } else {
    hello.set_store_type("dist_sync");
  }
  Send(node, request);
}

void Crowd::Beat(const Node& node) {
  proto::Control message;
  *message.mutable_heartbeat() = node.map_ack;
  message.mutable_heartbeat()->set_progress(now_.time_since_epoch() / 1ms);
  // As large as after days of training.
  proto::NodeStats& stats = *message.mutable_heartbeat()->mutable_stats();
  stats.set_resident_bytes(kLargeCount);
  stats.set_noted_us(kLargeCount);
  stats.set_sent_bytes(kLargeCount);
  stats.set_received_bytes(kLargeCount);
  if (node.role == Role::kServer) {
    stats.set_updates(kLargeCount);
    stats.mutable_stalls()->mutable_lacked()->Resize(config_.num_workers, 1000);
  } else {
    stats.set_last_step_us(kLargeCount);
  }
  Send(node, message);
}

void Crowd::EnterBarrier(const Node& node, proto::BarrierRequest::Kind kind) {
  proto::Control request;
  request.set_request_id(2 + node.barriers);
  proto::BarrierRequest& barrier_request = *request.mutable_barrier_request();
  barrier_request.set_group(static_cast<std::uint32_t>(Role::kWorker));
  barrier_request.set_epoch(node.barriers);
  barrier_request.set_kind(kind);
  barrier_request.set_tag(kind == proto::BarrierRequest::WHOLE ? "Barrier()"
                                                               : "Allreduce(float32[1000])");
  Send(node, request);
}

void Crowd::Kill(Node& node) {
  node.alive = false;
  coordinator_->OnLost(node.peer, "closed", now_);
}

void Crowd::Close(Node& worker) {
  departed_.push_back(worker.incarnation);
  proto::Control request;
  request.set_request_id(100);
  *request.mutable_goodbye()->mutable_told() = ToProto(worker.map);
  Send(worker, request);
}

bool Crowd::AtRest() {
  const std::vector<Node*> living = Living();
  const auto is_current = [&](const Node* node) {
    return node->map == FromProto(newest_.version());
  };
  const auto has_slot = std::ranges::count_if(newest_.workers(), IsLive) +
                        std::ranges::count_if(newest_.servers(), IsLive);
  proto::JobMap moved = newest_;
  return !coordinator_->outcome() && has_slot == std::ssize(living) &&
         std::ranges::all_of(living, is_current) && !MoveShards(moved);
}

}  // namespace

std::vector<Phase> MeasureScheduler(int workers, int servers) {
  return Crowd(workers, servers).Run();
}

}  // namespace kvstore
