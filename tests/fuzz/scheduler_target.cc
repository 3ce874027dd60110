// The scheduler's logic, which hears anything from eight peers, and reports on it.

#include <array>
#include <optional>

#include "fuzz/dialogue.h"
#include "fuzz/targets.h"
#include "glog/logging.h"
#include "scheduler/report.h"
#include "status/metrics.h"

namespace fuzz {
namespace {

using namespace kvstore;  // NOLINT(google-build-using-namespace)

// A cue's low three bits are a peer, or for kWait how long, and the next two are one of these.
enum Happening : std::uint8_t { kSay = 0, kDisconnect = 8, kWait = 16, kRestart = 24 };

class SchedulerRig {
 public:
  explicit SchedulerRig(std::uint8_t mode)
      : config_{.num_workers = 2,
                .num_servers = 2,
                .on_worker_death = static_cast<WorkerPolicy>(mode % 3),
                .timeout = std::chrono::seconds(20),
                .tuning = {.num_shards = 8}} {
    Restart();
  }

  const proto::JobMap& map() const { return job_->map(); }

  void Play(const Line& line) {
    const Peer peer = {0, line.cue % 8U + 1};
    proto::Control control;
    switch (line.cue & kRestart) {
      case kSay:
        took_all_ &=
            ParseControl(line.message, control) && job_->OnMessage(peer, control, now_).ok();
        break;
      case kDisconnect:
        job_->OnLost(peer, "closed", now_);
        break;
      case kWait:
        now_ += std::chrono::milliseconds(200 << line.cue % 8);
        job_->OnTick(now_);
        monitor_->OnTick(now_);
        break;
      default:
        Report();
        Restart();
    }
    for (const Envelope& envelope : job_->TakeEffects().messages) {
      CHECK(ParseControl(envelope.Encoded(), control));
      took_all_ &= !control.has_error() && !control.has_failure();
    }
  }

  bool Finish() {
    Report();
    return took_all_ && job_->running();
  }

 private:
  void Restart() {
    monitor_.reset();
    job_.emplace(config_, /*job_id=*/42, ++term_, now_);
    monitor_.emplace(*job_);
  }

  void Report() {
    CHECK(!MetricsOf(WriteReport(config_, *job_, *monitor_, {.now = now_})).empty());
  }

  const Config config_;
  Instant now_;
  std::uint64_t term_ = 0;
  std::optional<Coordinator> job_;
  std::optional<Monitor> monitor_;
  bool took_all_ = true;
};

bool RunScheduler(std::string_view input) {
  if (input.empty()) return false;
  SchedulerRig rig(input.front());
  for (const Line& line : ReadLines(input.substr(1))) rig.Play(line);
  return rig.Finish();
}

// Writes a dialogue against a real scheduler, so that the nodes know its maps. Peers 0 and 1 are
// workers, 7 is a reader, and the others are servers.
class ScriptWriter {
 public:
  explicit ScriptWriter(std::uint8_t mode) : rig_(mode), script_(1, static_cast<char>(mode)) {
    for (const int peer : {0, 1, 2, 3}) SayHello(peer);
    Rest();
  }

  const std::string& script() const { return script_; }

  void Add(int cue, const Message& message = {}) {
    script_ += Spell(cue, message);
    rig_.Play({static_cast<std::uint8_t>(cue), message});
  }

  template <typename Filler>
  void Say(int peer, const Filler& fill) {
    proto::Control control;
    control.set_request_id(script_.size());
    fill(control);
    Add(peer, Encode(control));
  }

  void SayHello(int peer, const proto::JobMap* memory = nullptr) {
    Say(peer, [&](proto::Control& control) {
      proto::Hello& hello = *control.mutable_hello();
      const Role role = peer < 2 ? Role::kWorker : peer < 7 ? Role::kServer : Role::kReader;
      hello.set_role(static_cast<std::uint32_t>(role));
      hello.set_rank(role == Role::kReader ? -1 : peer % 2);
      hello.set_num_workers(2);
      hello.set_num_servers(2);
      hello.set_van("tcp");
      if (role == Role::kWorker) hello.set_store_type("dist_sync");
      hello.mutable_node()->set_host("h");
      hello.mutable_node()->set_incarnation(peer + 1);
      if (role == Role::kServer) hello.mutable_node()->set_address("h:" + std::to_string(peer));
      if (memory == nullptr) return;
      *hello.mutable_memory()->mutable_map() = *memory;
      proto::Barrier& barrier = *hello.mutable_memory()->add_barriers();
      barrier.set_group(static_cast<std::uint32_t>(Role::kWorker));
      barrier.set_result(proto::Barrier::DONE);
    });
  }

  // Every node in the map sends a heartbeat, and some time passes.
  void Rest() {
    for (int peer = 0; peer < 7; ++peer) {
      const Role role = peer < 2 ? Role::kWorker : Role::kServer;
      const std::optional<int> slot = FindSlot(rig_.map(), role, peer + 1);
      if (!slot || !IsLive(SlotOf(rig_.map(), role, *slot))) continue;
      Say(peer, [&](proto::Control& control) {
        proto::Heartbeat& beat = *control.mutable_heartbeat();
        *beat.mutable_adopted() = *beat.mutable_settled() = rig_.map().version();
        beat.mutable_stats()->set_noted_us(std::ssize(script_));
        beat.mutable_stats()->set_steps(script_.size());
        proto::StallSamples& stalls = *beat.mutable_stats()->mutable_stalls();
        stalls.set_looks(script_.size());
        stalls.add_lacked(script_.size());
        stalls.mutable_wait()->add_missing_workers(0);
      });
    }
    Add(kWait + 3);
  }

  void EnterBarrier(std::uint32_t epoch, proto::BarrierRequest::Kind kind) {
    for (const int peer : {0, 1}) {
      Say(peer, [&](proto::Control& control) {
        proto::BarrierRequest& barrier_request = *control.mutable_barrier_request();
        barrier_request.set_group(static_cast<std::uint32_t>(Role::kWorker));
        barrier_request.set_epoch(epoch);
        barrier_request.set_kind(kind);
        barrier_request.set_tag(kLoadTag);
      });
      Add(kWait);
    }
  }

  void Restart() {
    const proto::JobMap memory = rig_.map();
    Add(kRestart);
    for (const int peer : {0, 1, 2, 3}) SayHello(peer, &memory);
    Rest();
  }

  void Close() {
    for (const int peer : {0, 1}) {
      Say(peer, [&](auto& c) { *c.mutable_goodbye()->mutable_told() = rig_.map().version(); });
    }
  }

 private:
  SchedulerRig rig_;
  std::string script_;
};

std::vector<std::string> SchedulerSeeds() {
  std::vector<std::string> seeds;
  for (std::uint8_t mode = 0; mode < 3; ++mode) {
    ScriptWriter barriers(mode);
    barriers.EnterBarrier(0, proto::BarrierRequest::WHOLE);
    barriers.Restart();
    barriers.EnterBarrier(1, proto::BarrierRequest::OPEN);
    barriers.EnterBarrier(2, proto::BarrierRequest::CLOSE);
    barriers.Close();
    ScriptWriter moves(mode);
    moves.Say(0, [](auto& c) { c.mutable_unreachable()->set_server(1); });
    moves.Add(kDisconnect + 3);
    moves.Rest();
    moves.SayHello(5);
    moves.Rest();
    moves.Rest();
    moves.SayHello(7);
    moves.Say(7, [](auto& c) { c.mutable_drain()->set_rank(0); });
    moves.Rest();
    seeds.insert(seeds.end(), {barriers.script(), moves.script()});
  }
  return seeds;
}

}  // namespace

Target SchedulerTarget() { return {RunScheduler, SchedulerSeeds, /*is_dialogue=*/true}; }

}  // namespace fuzz
