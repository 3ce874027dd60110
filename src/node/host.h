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

// What a node takes from its machine: time, chance, threads and a way to the scheduler. A simulator
// supplies its own, and so runs the real nodes deterministically. Thread-safe.
class Host {
 public:
  // Dropping one that has not ended lets it run on.
  class Thread {
   public:
    virtual ~Thread() = default;
    // Returns whether it has ended.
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
  // These two are as in base/memory_limits.h.
  virtual std::vector<MemoryGauge> MemoryGauges() = 0;
  virtual std::uint64_t Machine() = 0;
  virtual int Cores() = 0;
  virtual std::unique_ptr<Van> MakeControlVan(const std::string& secret) = 0;

  // One thread for all of these loops. It has ended when they all have.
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

// It has no state.
Host& ThisMachine();

}  // namespace kvstore
