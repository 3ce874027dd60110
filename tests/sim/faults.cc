#include "sim/faults.h"

#include <algorithm>

namespace kvstore::sim {
namespace {

// With the gap between heartbeats, well within their timeout.
constexpr Duration kLongestHiccup = 400ms;
// For redialling, and for the scheduler to judge the reports that it has gathered.
constexpr Duration kAftermath = 700ms;

}  // namespace

// A run with few kinds of fault has each often enough to reach what only their repetition does.
void Faults::Start() {
  menu_ = {&Faults::Crash};
  const int one_in = dice_.Pick({1, 3, 3});
  for (const Fault fault : {&Faults::Cut, &Faults::Spike, &Faults::Stall, &Faults::Freeze,
                            &Faults::Isolate, &Faults::BreakLink, &Faults::Split, &Faults::Crash,
                            &Faults::CrashHost, &Faults::Join, &Faults::Drain}) {
    if (dice_.OneIn(one_in)) menu_.insert(menu_.end(), dice_.Between(1, 3), fault);
  }
  if (plan_.Has(Step::kSave) || plan_.Has(Step::kPeriodicSave))
    menu_.insert(menu_.end(), menu_.size() / 2 + 1, &Faults::BreakStorage);
  if (plan_.hazards == Plan::kToCopies) {
    menu_.insert(menu_.end(), menu_.size() / 3 + 1, &Faults::Join);
    menu_.insert(menu_.end(), menu_.size() / 3 + 1, &Faults::Drain);
  }
  Arm();
}

void Faults::Arm() {
  const Instant earliest = plan_.survivable ? std::max(calm_at_, world_.now()) : world_.now();
  world_.At(earliest + dice_.UpTo(plan_.longest_calm), [this] {
    const auto fire = [this, trigger = armed_] {
      if (trigger != armed_) return;
      ++armed_;
      world_.After(dice_.UpTo(plan_.weather.latency), [this] { Strike(); });
    };
    const auto count_down = [this, fire, trigger = armed_] {
      if (trigger == armed_) observer_.AfterMessages(dice_.Between(1, 40), fire);
    };
    // The moments after a new map are the delicate ones, and few.
    const bool on_map = dice_.OneIn(3);
    on_map ? observer_.AfterNextMap(count_down) : count_down();
    world_.After(on_map ? 1200ms : 300ms, fire);
  });
}

void Faults::Strike() {
  if (left_ == 0 || launcher_.workers_are_done() || !world_.violation().empty()) return;
  // An Init can rightly be refused once a server has gone.
  if (plan_.tight && model_.set_up != model_.all_ranks()) return Arm();
  // Most such jobs would never start, and so test little.
  if (!observer_.map() && !dice_.OneIn(8)) return Arm();
  if (!launcher_.Alive().empty() && (this->*dice_.Pick(menu_))()) --left_;
  Arm();
}

bool Faults::Cut() {
  if (!MayDelay()) return false;
  Process& victim = *PickVictim();
  network_.CutOne(victim, dice_.Pick({Plane::kControl, Plane::kControl, Plane::kData}),
                  plan_.survivable ? 50ms : 2000ms);
  calm_at_ = world_.now() + 100ms;
  return true;
}

bool Faults::Spike() {
  if (!MayDelay()) return false;
  Process& victim = *PickVictim();
  const Duration length = dice_.UpTo(kLongestHiccup);
  network_.Block(victim, dice_.OneIn(2) ? PickVictim() : nullptr, length);
  Note("delay spike", victim, length, /*must_wait=*/true);
  return true;
}

bool Faults::Stall() {
  Process& victim = *PickVictim();
  // A server that is long silent, and whose connections keep breaking, is as good as unreachable.
  const bool brief = plan_.survivable && plan_.weather.cut_one_in > 0;
  const Duration length = dice_.UpTo(brief ? kLongestHiccup : 3s);
  victim.Stall(length);
  Note("stalled lane", victim, length, /*must_wait=*/true);
  return true;
}

bool Faults::Freeze() {
  Process& victim = *PickVictim();
  const Outage outage = PickOutage();
  const bool scheduler = victim.id().role == Role::kScheduler;
  if (!MayDelay() || (outage.fatal && !scheduler && !MayLose(victim))) return false;
  if (outage.fatal && !scheduler) launcher_.Excuse(victim);
  victim.Freeze(outage.length);
  Note("freeze", victim, outage.length, !outage.fatal || victim.id().role != Role::kServer);
  return true;
}

bool Faults::Isolate() {
  Process& victim = *PickVictim();
  const bool scheduler = victim.id().role == Role::kScheduler;
  // A scheduler whose connections all close cannot tell that the fault is its own.
  const bool rejects = dice_.OneIn(2) && !(scheduler && plan_.survivable);
  Outage outage = PickOutage();
  outage.fatal |= rejects;
  if (!MayDelay() || (outage.fatal && !scheduler && !MayLose(victim))) return false;
  if (outage.fatal && !scheduler) launcher_.Excuse(victim);
  Part(victim, nullptr, outage.length, rejects);
  Note("full partition", victim, outage.length, !outage.fatal || victim.id().role != Role::kServer);
  return true;
}

bool Faults::BreakLink() {
  Process* a = PickVictim();
  Process* b = PickVictim();
  if (a->id().role > b->id().role) std::swap(a, b);
  const Role first = a->id().role;
  if (a == b || first > Role::kServer || !MayDelay()) return false;
  const bool rejects = dice_.OneIn(2);
  Outage outage = PickOutage();
  outage.fatal |= rejects && first == Role::kScheduler;

  // The scheduler gives up on its peer, a reader on the job, and the job on a server.
  std::vector<Process*> at_risk = {first == Role::kScheduler || b->id().role == Role::kReader ? b
                                                                                              : a};
  if (first == Role::kServer && b->id().role == Role::kServer) at_risk.push_back(b);
  if (outage.fatal) {
    if (!std::ranges::all_of(at_risk, [&](const Process* each) { return MayLose(*each); }))
      return false;
    for (const Process* each : at_risk) launcher_.Excuse(*each);
  }
  Part(*a, b, outage.length, rejects);
  world_.Trace("breaks the link to " + b->label());
  // A link that has never been up is given far longer.
  const bool fails_over = outage.fatal && at_risk.front()->id().role == Role::kServer &&
                          (first == Role::kScheduler || observer_.HaveTalked(*a, *b));
  Note("one-link partition", *a, outage.length, !fails_over);
  return true;
}

// The smaller side has a server, and nodes that go on relying on it after it has been deposed.
bool Faults::Split() {
  const std::vector<Process*> servers = launcher_.Alive(Role::kServer);
  const std::vector<Process*> readers = launcher_.Alive(Role::kReader);
  if (servers.empty() || !MayDelay()) return false;
  std::vector<Process*> side = {dice_.Pick(servers)};
  if (!readers.empty()) side.push_back(dice_.Pick(readers));
  if (Process* third = PickVictim(); dice_.OneIn(2)) {
    if (plan_.survivable && third->id().role != Role::kWorker) return false;
    side.push_back(third);
  }
  if (!std::ranges::all_of(side, [&](const Process* each) { return MayLose(*each); })) return false;
  const Outage outage = PickOutage();
  const bool rejects = dice_.OneIn(2);
  for (Process* a : side) {
    launcher_.Excuse(*a);
    for (Process* b : launcher_.Alive()) {
      if (std::ranges::count(side, b) == 0) Part(*a, b, outage.length, rejects);
    }
    Note("split network", *a, outage.length, a->id().role == Role::kWorker);
  }
  return true;
}

bool Faults::Crash() {
  Process& victim = *PickVictim();
  const Role role = victim.id().role;
  if (role != Role::kScheduler && !MayLose(victim)) return false;
  // When a machine loses power, nobody closes its connections.
  if (role != Role::kScheduler && dice_.OneIn(4)) {
    network_.Block(victim, nullptr, 3s);
    model_.healed_at = std::max(model_.healed_at, world_.now() + 3s);
  }
  victim.Crash();
  Note(std::string("crashed ") + NameOf(role), victim, {}, /*must_wait=*/false);
  return true;
}

bool Faults::CrashHost() {
  const std::vector<Process*> servers = launcher_.Alive(Role::kServer);
  if (servers.empty()) return false;
  const std::string host = dice_.Pick(servers)->Name();
  if (plan_.survivable) {
    if (!MayLoseServer() || launcher_.drains_pending() > 0) return false;
    // No step of a move can then put both copies of a shard there.
    const proto::JobMap& map = *observer_.map();
    const auto is_there = [&](ServerId server) {
      return map.servers(server).node().host() == host;
    };
    for (int shard = 0; shard < map.primary_size(); ++shard) {
      const Copies copies = CopiesOf(map, shard);
      if (copies.joining != kNoServer || (is_there(copies.primary) && is_there(copies.backup)))
        return false;
    }
  }
  for (Process* server : servers) {
    if (server->Name() != host) continue;
    server->Crash();
    Note("crashed host", *server, {}, /*must_wait=*/false);
  }
  return true;
}

bool Faults::Join() {
  if (launcher_.Alive(Role::kServer).size() >= 5) return false;
  world_.Count("fault: new server");
  launcher_.AddServer();
  return true;
}

bool Faults::Drain() {
  if (!observer_.map()) return false;
  const proto::JobMap& map = *observer_.map();
  world_.Count("fault: drain");
  launcher_.Drain(map.servers(dice_.Pick(LiveServers(map))).rank());
  return true;
}

bool Faults::BreakStorage() {
  const std::vector<Process*> servers = launcher_.Alive(Role::kServer);
  // A load that has begun cannot be taken back, and Resume counts a failed call like any other.
  if (servers.empty() || plan_.mortal_workers || (plan_.survivable && plan_.Has(Step::kLoad)))
    return false;
  Process& victim = *dice_.Pick(servers);
  const Duration length = dice_.UpTo(3s);
  victim.BreakStorage(length);
  Note("broken storage", victim, length, /*must_wait=*/true);
  return true;
}

Process* Faults::PickVictim() {
  Role role =
      dice_.Pick({Role::kScheduler, Role::kScheduler, Role::kServer, Role::kServer, Role::kServer,
                  Role::kServer, Role::kWorker, Role::kWorker, Role::kReader});
  if (plan_.hazards != Plan::kAny && dice_.OneIn(2))
    role = plan_.hazards == Plan::kToCopies ? Role::kServer : Role::kWorker;
  const std::vector<Process*> of_role = launcher_.Alive(role);
  return dice_.Pick(of_role.empty() ? launcher_.Alive() : of_role);
}

Faults::Outage Faults::PickOutage() {
  if (dice_.OneIn(3)) return {dice_.UpTo(kLongestHiccup), false};
  return {dice_.Between(kLongestHiccup, dice_.OneIn(5) ? 6s : 2s), true};
}

bool Faults::MayLose(const Process& process) const {
  const Role role = process.id().role;
  // Under this policy nearly every job would end at its first fault.
  if (!plan_.survivable) return role != Role::kWorker || plan_.mortal_workers || dice_.OneIn(4);
  if (role == Role::kReader) return true;
  if (role == Role::kServer) return MayLoseServer();
  if (!plan_.mortal_workers || model_.set_up != model_.all_ranks()) return false;
  if (plan_.policy() == WorkerPolicy::kWait) return true;
  // Another must stay, and not one that is on its way out.
  return std::ranges::any_of(observer_.map()->workers(), [&](const proto::NodeSlot& slot) {
    const Process* other = observer_.ProcessOf(slot);
    return other != &process && slot.since() == 1 && IsLive(slot) && !other->crashed();
  });
}

bool Faults::MayLoseServer() const {
  if (!observer_.HasTwoCopies()) return false;
  int staying = -launcher_.drains_pending();
  for (const proto::NodeSlot& slot : observer_.map()->servers()) {
    if (IsLive(slot) && !observer_.ProcessOf(slot)->alive()) return false;
    staying += slot.state() == proto::NodeSlot::PRESENT;
  }
  return staying >= 2;
}

// A scheduler that is starting or recovering has less patience.
bool Faults::MayDelay() const {
  const std::vector<Process*> schedulers = launcher_.Alive(Role::kScheduler);
  return !plan_.survivable || (!schedulers.empty() && observer_.IsInJob(*schedulers.front()));
}

void Faults::Part(Process& a, Process* b, Duration length, bool rejects) {
  rejects ? network_.Reject(a, b, length) : network_.Block(a, b, length);
}

void Faults::Note(const std::string& fault, const Process& victim, Duration length,
                  bool must_wait) {
  world_.Count("fault: " + fault);
  world_.Trace("FAULT " + fault + ": " + victim.label() + ", " + FormatMilliseconds(length));
  const Instant end = world_.now() + length;
  model_.healed_at = std::max(model_.healed_at, end);
  waiting_until_ = std::max(waiting_until_, must_wait ? end : world_.now());
  if (length > Duration()) calm_at_ = std::max(calm_at_, end + std::min(length, kAftermath));
}

}  // namespace kvstore::sim
