#pragma once

#include <string>
#include <vector>

#include "sim/launcher.h"

namespace kvstore::sim {

// Strikes a job with its plan's faults, at moments when messages are on their way. In a survivable
// plan it leaves out each fault that the job could rightly die of, given the faults before it.
class Faults {
 public:
  // The references outlive this.
  Faults(World& world, Network& network, Model& model, Observer& observer, Launcher& launcher)
      : world_(world), network_(network), model_(model), observer_(observer), launcher_(launcher) {}

  void Start();

  // Until then, a fault that the job can only sit out is in force.
  Instant waiting_until() const { return waiting_until_; }

 private:
  using Fault = bool (Faults::*)();
  // What a fault does to a node that the job cannot reach or hear meanwhile.
  struct Outage {
    Duration length;
    // The scheduler may give up on the node.
    bool fatal;
  };

  void Arm();
  void Strike();

  // Each returns false if it does not fit the moment.
  bool Cut();
  bool Spike();
  bool Stall();
  bool Freeze();
  bool Isolate();
  bool BreakLink();
  bool Split();
  bool Crash();
  bool CrashHost();
  bool Join();
  bool Drain();
  bool BreakStorage();

  Process* PickVictim();
  Outage PickOutage();
  bool MayLose(const Process& process) const;
  bool MayLoseServer() const;
  bool MayDelay() const;
  void Part(Process& a, Process* b, Duration length, bool rejects);
  void Note(const std::string& fault, const Process& victim, Duration length, bool must_wait);

  World& world_;
  Network& network_;
  Model& model_;
  Observer& observer_;
  Launcher& launcher_;
  const Plan& plan_ = model_.plan;
  Dice& dice_ = world_.dice();

  std::vector<Fault> menu_;
  int left_ = plan_.faults;
  // Tells the current trigger from those that have been overtaken.
  int armed_ = 0;
  Instant waiting_until_;

  // Until then the last fault may yet cost a node its place.
  Instant calm_at_;
};

}  // namespace kvstore::sim
