#include "sim/simulate.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/completion.h"
#include "glog/logging.h"
#include "sim/faults.h"

namespace kvstore::sim {
namespace {

// A silent death and a scheduler's recovery take a heartbeat timeout each, and may follow each
// other.
constexpr Duration kLongestPause = 3500ms;
// Beyond its timeout, a node waits for failed connections and for the scheduler's verdict.
constexpr Duration kTimeToFail = 5s;
// Some fifty times what a job needs.
constexpr int kMostEvents = 3'000'000;

// Sends the nodes' logs to the trace, and nowhere else.
class LogCapture final : public google::LogSink {
 public:
  explicit LogCapture(World& world) : world_(world) {
    if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("sim");
    for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity)
      google::SetLogDestination(severity, "");
    FLAGS_stderrthreshold = google::GLOG_FATAL;
    google::AddLogSink(this);
  }
  ~LogCapture() override { google::RemoveLogSink(this); }

  using LogSink::send;
  void send(google::LogSeverity /*severity*/, const char* /*path*/, const char* /*file*/,
            int /*line*/, const google::LogMessageTime& /*time*/, const char* message,
            std::size_t size) override {
    const std::string text(message, size);
    world_.Trace("logs: " + text);
    if (absl::StrContains(text, "keep one copy, since")) world_.Count("path: copy waits for room");
  }

 private:
  World& world_;
};

// In memory if possible, because checkpoints call fsync.
std::string CheckpointFolder() {
  const std::filesystem::path parent =
      access("/dev/shm", W_OK) == 0 ? "/dev/shm" : std::filesystem::temp_directory_path();
  return parent / absl::StrFormat("kvstore-sim-%d", getpid());
}

// Only one thread runs at a time, and to wake the next on another core costs ten times as much.
void StayOnThisCore() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(std::max(sched_getcpu(), 0), &cores);
  sched_setaffinity(0, sizeof(cores), &cores);
}

class Simulation {
 public:
  Simulation(std::uint64_t seed, const Settings& settings)
      : world_(Dice(seed).Bits(), settings.trace),
        plan_(MakePlan(world_.dice(), settings.adjust)) {}

  Verdict Run(const std::function<void(const Stage&)>& script) {
    world_.Trace(plan_.Describe());
    std::filesystem::remove_all(folder_);
    launcher_.StartJob();
    script ? script(stage_) : faults_.Start();
    CheckProgress();
    for (int events = 0; !launcher_.all_exited() && world_.RunNextEvent(); ++events) {
      if (events == kMostEvents) world_.Violate("the nodes keep busy and get nowhere");
      if (!world_.violation().empty() || observer_.is_forgotten()) launcher_.KillAll();
    }
    observer_.is_forgotten() ? world_.Count("end: forgotten by its scheduler")
                             : launcher_.JudgeJob();
    model_.CheckReturnedArrays();
    std::filesystem::remove_all(folder_);
    return {world_.violation(), world_.fingerprint(), world_.counts(), longest_pause_};
  }

 private:
  void CheckProgress() {
    const Instant last_change = std::max(model_.last_progress, launcher_.last_change());
    if (plan_.survivable && (model_.finished | model_.buried) != model_.all_ranks()) {
      const Duration pause = world_.now() - std::max(last_change, faults_.waiting_until());
      longest_pause_ = std::max(longest_pause_, pause);
      if (pause > kLongestPause) world_.Violate("the job has paused for " + FormatSeconds(pause));
    }
    if (world_.now() >
        std::max(last_change, model_.healed_at) + plan_.config.timeout + kTimeToFail) {
      std::string names;
      for (const Process* process : launcher_.Alive()) names += " " + process->label();
      world_.Violate("these neither finish nor fail:" + names);
    }
    world_.After(100ms, [this] { CheckProgress(); });
  }

  World world_;
  const Plan plan_;
  const std::string folder_ = CheckpointFolder();
  LogCapture logs_{world_};
  Model model_{world_, plan_};
  Observer observer_{world_, model_};
  Network network_{world_, plan_.weather, std::bind_front(&Observer::OnSend, &observer_)};
  Launcher launcher_{world_, network_, model_, observer_, folder_};
  Faults faults_{world_, network_, model_, observer_, launcher_};
  const Stage stage_{world_, network_, observer_, launcher_, model_};
  Duration longest_pause_{};
};

}  // namespace

Verdict Simulate(std::uint64_t seed, const Settings& settings) {
  Verdict verdict;
  // The loops' thread must never block, which is no state to leave the caller's in.
  std::thread([&] {
    StayOnThisCore();
    ForbidBlockingOnThisThread();
    verdict = Simulation(seed, settings).Run(settings.script);
  }).join();
  return verdict;
}

}  // namespace kvstore::sim
