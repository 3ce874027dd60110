#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/memory_limits.h"
#include "node/event_loop.h"

namespace kvstore {

// What every role takes from its machine: time, random numbers, threads and a van to the scheduler.
// The simulator supplies its own, and so runs the real nodes deterministically. Thread-safe.
class Host {
 public:
  // Destroying a Thread that has not ended detaches it.
  class Thread {
   public:
    virtual ~Thread() = default;
    // Returns whether the thread has ended.
    virtual bool JoinWithin(Duration limit) = 0;
    virtual void Join() = 0;
  };

  virtual ~Host() = default;

  virtual std::string Name() = 0;
  virtual Instant Now() = 0;
  // Unlike Now, this goes on growing from one process to the next.
  virtual std::uint64_t CalendarMicroseconds() = 0;
  virtual std::uint64_t Random() = 0;
  virtual std::uint64_t ResidentBytes() = 0;
  // See ReadMemoryGauges and MachineId for these two.
  virtual std::vector<MemoryGauge> MemoryGauges() = 0;
  virtual std::uint64_t Machine() = 0;
  virtual int Cores() = 0;
  virtual std::unique_ptr<Van> MakeControlVan(const std::string& secret) = 0;

  // Starts one thread for all of these loops, which ends when they all have.
  virtual std::unique_ptr<Thread> RunAll(std::vector<EventLoop::Task> loops) = 0;
  std::unique_ptr<Thread> Run(EventLoop& loop, EventLoop::Handler& handler,
                              std::function<void(absl::Status)> done) {
    return RunAll({{&loop, &handler, std::move(done)}});
  }
  // For work that would hold up a loop, such as writing files.
  virtual std::unique_ptr<Thread> Spawn(std::function<void()> work) = 0;

  std::function<Instant()> clock() {
    return [this] { return Now(); };
  }
};

// The real machine. It has no state, so all nodes of a process can share it.
Host& ThisMachine();

}  // namespace kvstore
