#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "device/kernel.h"
#include "kvstore/buffer.h"
#include "kvstore/device.h"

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

// Names a GPU's queue of work, which runs in order, or else the calling thread. Failures throw
// Error. Thread-safe.
struct Stream {
  // The library has a stream for each of these on each GPU, so that none waits for another's work.
  enum class Purpose {
    // Operations on arrays.
    kCompute,
    // A store's sums and updates.
    kStore,
    // The far half of a copy between GPUs that are not peers.
    kRelay,
    // Transfers' blocks. These two never wait for an event, so their copies end soon.
    kDownload,
    kUpload,
  };

  // For the CPU, the calling thread.
  static Stream Of(Device device, Purpose purpose);

  bool on_gpu() const { return device.is_gpu(); }
  bool operator==(const Stream&) const = default;

  // Memory for the work that this stream is given from now until the buffer is dropped. Other
  // streams' use of it must fall between those two points.
  Buffer Allocate(std::size_t size) const;

  // The rest is for a GPU.

  // Like Allocate, filled with `parts` from the host. Blocks for the copy, but not for the work
  // that this stream holds.
  Buffer Upload(std::span<const Buffer> parts) const;

  // See ForEach.
  template <typename F>
  void Launch(std::int64_t n, const F& f) const {
    if (n > 0) LaunchKernel(n, Kernel::Of(f));
  }
  void LaunchKernel(std::int64_t n, const Kernel& kernel) const;
  // For work that a LaunchList does not collect, and that must follow what it has.
  void SubmitCollected() const;

  // Marks the end of the work given so far.
  Event Record() const;
  // Holds back later work, but not the caller.
  void WaitFor(const Event& event) const;
  bool Idle() const;
  // Blocks, as Event::Wait does.
  void Synchronize() const;

  Device device;
  GpuStream handle = nullptr;
};

// A point in a GPU's stream. Copies name the same point. Failures throw Error. Thread-safe.
class Event {
 public:
  const Stream& stream() const { return stream_; }

  // For two events of one stream: whether `other` covers all work queued before this was asked for.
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
