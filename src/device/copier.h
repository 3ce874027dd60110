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

// Moves blocks between GPUs and host memory while its caller does other work. The GPUs' work on
// those blocks must have ended before. The copies go by DMA, straight to and from any memory that
// can be pinned; other memory is slower, and may block. Failures throw Error. Not thread-safe.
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
  // Stands for some copies, or for none.
  class Ticket {
   public:
    // As of the last Poll.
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

  // Host memory for blocks on their way to or from a GPU.
  Buffer Take(std::size_t size);

  Download Fetch(Address from, std::size_t size) { return Fetch(from, Take(size)); }
  // `into` is from Take.
  Download Fetch(Address from, Buffer into);
  // Lands after the fetches from that GPU that any copier has submitted so far.
  Ticket FollowFetches(Device device);
  // Writes `bytes`, which stay unchanged while their owner is held, at `offset` in each target.
  Ticket Deliver(const Buffer& bytes, std::span<const Address> targets, std::size_t offset);

  // Starts the copies that were waiting for company.
  void Submit();
  // The same, and finds out what has landed. While busy, it wants to be called again after Pause.
  void Poll();
  bool busy() const { return !groups_.empty(); }
  Duration Pause() const { return polling_.Pause(Clock::now()); }

  void Wait(const Ticket& ticket);
  // Waits until no copy touches any array.
  absl::Status Drain();
  // For when Drain fails. Forgets the copies, and keeps `arrays` and their host memory until they
  // end.
  void Abandon(const std::shared_ptr<void>& arrays);

 private:
  Group& OpenGroup(const Stream& stream);
  void Close(Group& group);
  Ticket Newest() const;
  // The stream's purpose tells the direction.
  void Start(Stream::Purpose purpose, Address on_gpu, const Buffer& on_host);

  Polling polling_;
  std::optional<BufferPool> staging_;
  // Oldest first. A group counts as landed only after those before it.
  std::deque<std::shared_ptr<Group>> groups_;
  // Those that have no event yet; at most one for each stream.
  std::vector<Group*> open_;
};

}  // namespace kvstore
