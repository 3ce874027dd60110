#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "device/kernel.h"
#include "kvstore/buffer.h"
#include "kvstore/device.h"

// Streams and events, which order work on a GPU. NDArray, the updaters and the worker queue all GPU
// work through them, on any thread. A CPU stream stands for the calling thread, so that the same
// code serves both devices.
namespace kvstore {

struct Address {
  Device device;
  std::byte* data = nullptr;

  Address operator+(std::size_t bytes) const { return {device, data + bytes}; }
};

struct MemoryCopy {
  Address to;
  Address from;
  std::size_t size;
};

class Event;

// A handle to a GPU's queue of work, which runs in order. Failures throw Error.
struct Stream {
  // The library has a stream for each purpose on each GPU, so that none waits for another's work.
  enum class Purpose {
    // Operations on arrays.
    kCompute,
    // A store's sums and updates.
    kStore,
    // The other GPU's half of a copy between two that are not peers.
    kRelay,
    // Blocks of pushes and pulls. These two never wait for an event, so their copies end soon.
    kDownload,
    kUpload,
  };

  // Returns the library's stream for that purpose, or for the CPU the calling thread.
  static Stream Of(Device device, Purpose purpose);

  bool on_gpu() const { return device.is_gpu(); }
  bool operator==(const Stream&) const = default;

  // Memory for the work that this stream is given from now until the buffer is dropped. Other
  // streams' use of it must fall between those two points.
  Buffer Allocate(std::size_t size) const;

  // The remaining functions need a GPU's stream.

  // Like Allocate, filled with `parts` from the host. Blocks for the copy, but not for the work
  // that this stream holds.
  Buffer Upload(std::span<const Buffer> parts) const;

  // Queues f(i) for every i in [0, n), under the rules of ForEach.
  template <typename F>
  void Launch(std::int64_t n, const F& f) const {
    if (n > 0) LaunchKernel(n, Kernel::Of(f));
  }
  void LaunchKernel(std::int64_t n, const Kernel& kernel) const;
  // Submits the current LaunchList, before work that the list cannot collect and that follows it.
  void SubmitCollected() const;

  // Marks the end of the work given so far.
  Event Record() const;
  // Makes this stream's later work wait for `event`. The caller does not block.
  void WaitFor(const Event& event) const;
  bool Idle() const;
  // Blocks until the stream is idle, with the deadline of Event::Wait.
  void Synchronize() const;

  Device device;
  GpuStream handle = nullptr;
};

// A point in a GPU's stream. Copies name the same point. Failures throw Error. Thread-safe.
class Event {
 public:
  const Stream& stream() const { return stream_; }

  // For two events of one stream: whether this one was created first, so that `other` covers all
  // work that was queued before this one was requested.
  bool Precedes(const Event& other) const;

  bool Done() const;
  // Throws kDeadlineExceeded after `timeout`, or KVSTORE_TIMEOUT.
  void Wait() const;
  void Wait(std::chrono::steady_clock::duration timeout) const;

 private:
  friend struct Stream;
  struct Handle;
  explicit Event(const Stream& stream);

  Stream stream_;
  std::shared_ptr<Handle> handle_;
};

}  // namespace kvstore
