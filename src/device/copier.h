#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/memory.h"
#include "device/polling.h"
#include "device/stream.h"

namespace kvstore {

// Moves blocks between GPUs and host memory while its caller does other work. Each lane of a worker
// and each thread of the local store has its own, and only that thread calls it. The GPUs' work on
// a block must have ended before its copy starts. Copies go by DMA to and from any memory that can
// be pinned; other memory is slower, and may block. Failures throw Error.
class Copier {
  // Copies that are submitted together and share an event, since each call costs about as much as a
  // small copy.
  struct Group {
    Stream stream;
    std::size_t bytes = 0;
    std::vector<MemoryCopy> unsubmitted;
    std::vector<std::shared_ptr<void>> host_memory;
    std::optional<Event> end;
    bool landed = false;
  };

 public:
  // Tracks a set of copies, which may be empty.
  class Ticket {
   public:
    // Whether all of the copies had ended at the last Poll.
    bool landed() const { return !last_ || last_->landed; }

   private:
    friend class Copier;
    std::shared_ptr<const Group> last_;
  };
  struct Download {
    Buffer bytes;
    Ticket ticket;
  };

  // `staging` is a StagingPool. Without one, the process's is used when a GPU first needs it.
  explicit Copier(Duration timeout, std::optional<BufferPool> staging = std::nullopt)
      : polling_(timeout, Clock::now()), staging_(std::move(staging)) {}

  // Allocates host memory for a block on its way to or from a GPU.
  Buffer Take(std::size_t size);

  Download Fetch(Address from, std::size_t size) { return Fetch(from, Take(size)); }
  // Starts a download to `into`, which must come from Take.
  Download Fetch(Address from, Buffer into);
  // Returns a ticket that lands after all downloads from `device` that any copier has submitted.
  Ticket FollowFetches(Device device);
  // Writes `bytes`, which stay unchanged while their owner is held, at `offset` in each target.
  Ticket Deliver(const Buffer& bytes, std::span<const Address> targets, std::size_t offset);

  // Starts the copies that were held back to be batched.
  void Submit();
  // Submits, and updates the tickets. While busy(), call it again after Pause().
  void Poll();
  bool busy() const { return !groups_.empty(); }
  Duration Pause() const { return polling_.Pause(Clock::now()); }

  void Wait(const Ticket& ticket);
  // Waits until no copy touches any array.
  absl::Status Drain();
  // Call this if Drain fails. It forgets the copies, but keeps `arrays` and the host memory alive
  // until the GPU has finished with them.
  void Abandon(const std::shared_ptr<void>& arrays);

 private:
  Group& OpenGroup(const Stream& stream);
  void Close(Group& group);
  Ticket Newest() const;
  // `purpose` is kDownload or kUpload, and so gives the direction of the copy.
  void Start(Stream::Purpose purpose, Address on_gpu, const Buffer& on_host);

  Polling polling_;
  std::optional<BufferPool> staging_;
  // Oldest first. A group counts as landed only after those before it.
  std::deque<std::shared_ptr<Group>> groups_;
  // The groups that still accept copies, at most one for each stream. They have no event yet.
  std::vector<Group*> open_;
};

}  // namespace kvstore
