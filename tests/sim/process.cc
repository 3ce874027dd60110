#include "sim/process.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "base/completion.h"
#include "base/status.h"
#include "glog/logging.h"
#include "sim/network.h"

namespace kvstore::sim {
namespace {

constexpr Duration kSlowestWakeUp = 300us;
constexpr Duration kSlowestFileWork = 100ms;

void Acquire(sem_t& semaphore) {
  while (sem_wait(&semaphore) != 0) {
  }
}

// The kernel's own errors. Its limits are the whole process's, but only one thread runs at a time.
class BrokenStorage {
 public:
  explicit BrokenStorage(Dice& dice) : resource_(dice.OneIn(2) ? RLIMIT_FSIZE : RLIMIT_NOFILE) {
    std::signal(SIGXFSZ, SIG_IGN);
    getrlimit(resource_, &usual_);
    const rlimit broken = {
        resource_ == RLIMIT_FSIZE ? static_cast<rlim_t>(dice.Between(0, 300)) : 0, usual_.rlim_max};
    setrlimit(resource_, &broken);
  }
  ~BrokenStorage() { setrlimit(resource_, &usual_); }
  BrokenStorage(const BrokenStorage&) = delete;
  BrokenStorage& operator=(const BrokenStorage&) = delete;

 private:
  const int resource_;
  rlimit usual_ = {};
};

}  // namespace

class Process::Handle final : public Host::Thread {
 public:
  explicit Handle(std::vector<Strand*> strands) : strands_(std::move(strands)) {}

  bool JoinWithin(Duration limit) override { return JoinBy(process().Now() + limit); }
  void Join() override { JoinBy(Instant::max()); }

 private:
  Process& process() { return *strands_.front()->process; }
  bool ended() const { return std::ranges::all_of(strands_, &Strand::ended); }

  bool JoinBy(Instant deadline) {
    if (process().running_->kind == Strand::Kind::kMain) {
      process().Block([this] { return ended(); }, deadline);
    } else if (!ended()) {
      CHECK(strands_.front()->kind == Strand::Kind::kWork) << "a loop waits for another";
      strands_.front()->advance();
    }
    return ended();
  }

  const std::vector<Strand*> strands_;
};

Process::Process(World& world, Network& network, NodeId id, std::string label, std::string host)
    : world_(world), network_(network), id_(id), label_(std::move(label)), host_(std::move(host)) {
  sem_init(&main_may_run_, 0, 0);
  sem_init(&main_has_stopped_, 0, 0);
}

Process::~Process() {
  sem_destroy(&main_may_run_);
  sem_destroy(&main_has_stopped_);
}

void Process::Start(std::function<absl::Status()> main, std::function<void()> on_exit) {
  main_ = std::thread([this, main = std::move(main)] {
    Acquire(main_may_run_);
    BlockThisThreadWith(
        [this](const std::function<bool()>& ready) { Block(ready, Instant::max()); });
    absl::Status returned;
    const absl::Status thrown = Catching([&] { returned = main(); });
    outcome_ = thrown.ok() ? returned : thrown;
    sem_post(&main_has_stopped_);
  });
  Strand& strand = AddStrand(Strand::Kind::kMain);
  strand.advance = [this, &strand, on_exit = std::move(on_exit)] {
    if (!MainIsReady()) return;
    sem_post(&main_may_run_);
    Acquire(main_has_stopped_);
    if (!exited()) return;
    main_.join();
    strand.ended = true;
    if (!crashed_) world_.Trace("exits: " + outcome_->ToString());
    network_.Unplug(*this);
    for (Strand& other : strands_) Advance(other);
    on_exit();
  };
  Wake(strand);
}

void Process::Crash() {
  if (!alive()) return;
  crashed_ = true;
  frozen_until_ = {};
  network_.Unplug(*this);
  WakeAll();
}

void Process::Freeze(Duration length) {
  frozen_until_ = std::max(frozen_until_, Now() + length);
  world_.After(length, [this] { WakeAll(); });
}

void Process::Stall(Duration length) {
  std::vector<Strand*> lanes;
  for (Strand& strand : strands_) {
    if (strand.kind == Strand::Kind::kLoop) lanes.push_back(&strand);
  }
  if (lanes.size() < 2) return;
  // The first loop is the tie to the scheduler.
  lanes.erase(lanes.begin());
  Strand& lane = *world_.dice().Pick(lanes);
  lane.stalled_until = std::max(lane.stalled_until, Now() + length);
  world_.After(length, [this] { WakeAll(); });
}

void Process::Sleep(Duration length) {
  Block([this] { return crashed_; }, Now() + length);
}

void Process::Block(const std::function<bool()>& ready, Instant deadline) {
  if (ready()) return;
  main_waits_for_ = &ready;
  main_deadline_ = deadline;
  if (deadline != Instant::max()) SetAlarm(strands_.front(), deadline);
  sem_post(&main_has_stopped_);
  Acquire(main_may_run_);
  main_waits_for_ = nullptr;
}

bool Process::MainIsReady() const {
  return main_waits_for_ == nullptr || world_.now() >= main_deadline_ || (*main_waits_for_)();
}

std::unique_ptr<Van> Process::MakeControlVan(const std::string& /*secret*/) {
  return network_.MakeVan(*this, Plane::kControl);
}

std::unique_ptr<Host::Thread> Process::RunAll(std::vector<EventLoop::Task> loops) {
  std::vector<Strand*> strands;
  strands.reserve(loops.size());
  for (EventLoop::Task& task : loops) strands.push_back(&AddLoop(std::move(task)));
  return std::make_unique<Handle>(std::move(strands));
}

Process::Strand& Process::AddLoop(EventLoop::Task task) {
  Strand& strand = AddStrand(Strand::Kind::kLoop);
  strand.loop = task.loop;
  strand.advance = [this, &strand, task = std::move(task)]() mutable {
    EventLoop& loop = *task.loop;
    const absl::Status thrown = !alive() ? absl::AbortedError("killed") : Catching([&] {
      const Instant next = loop.Turn(*task.handler);
      if (next != Instant::max()) SetAlarm(strand, Now() + (next - loop.Now()));
    });
    if (thrown.ok() && !loop.stopped()) return;
    loop.Shut();
    std::exchange(task.done, nullptr)(thrown);
    strand.ended = true;
  };
  Wake(strand);
  return strand;
}

std::unique_ptr<Host::Thread> Process::Spawn(std::function<void()> work) {
  Strand& strand = AddStrand(Strand::Kind::kWork);
  strand.advance = [this, &strand, work = std::move(work)]() mutable {
    std::optional<BrokenStorage> broken;
    if (Now() < storage_broken_until_) broken.emplace(world_.dice());
    if (const auto once = std::exchange(work, nullptr); alive()) once();
    strand.ended = true;
  };
  strand.stalled_until = Now() + world_.dice().UpTo(kSlowestFileWork);
  SetAlarm(strand, strand.stalled_until);
  return std::make_unique<Handle>(std::vector{&strand});
}

Process::Strand& Process::AddStrand(Strand::Kind kind) {
  return strands_.emplace_back(Strand{.kind = kind, .process = this});
}

void Process::Wake(Strand& strand) {
  if (strand.ended || std::exchange(strand.woken, true)) return;
  world_.After(world_.dice().UpTo(kSlowestWakeUp), [this, &strand] {
    strand.woken = false;
    Advance(strand);
  });
}

void Process::WakeAll() {
  for (Strand& strand : strands_) Wake(strand);
}

void Process::SetAlarm(Strand& strand, Instant when) {
  if (when <= Now()) return Wake(strand);
  if (std::exchange(strand.alarm, when) == when) return;
  world_.At(when, [this, &strand] {
    if (strand.alarm == Now()) Advance(strand);
  });
}

void Process::Advance(Strand& strand) {
  if (strand.ended || (alive() && (frozen() || Now() < strand.stalled_until))) return;
  world_.SetActor(label_);
  running_ = &strand;
  strand.advance();
  running_ = nullptr;
  for (Strand& other : strands_) {
    if (other.ended || other.kind == Strand::Kind::kWork) continue;
    if (other.loop != nullptr ? other.loop->mailbox()->woken() : MainIsReady()) Wake(other);
  }
}

}  // namespace kvstore::sim
