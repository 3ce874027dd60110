#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "base/memory.h"
#include "base/unique_fd.h"

namespace kvstore {

// Memory that other processes of this host can read in place, so that the shm van need not copy it.
// It is a memfd that only grows; a BufferPool reuses its memory, or has holes punched in it.
// Workers and servers allocate arrays and blocks from it, on any thread.
class SharedArena final : public MemorySource {
 public:
  // Below this, a copy costs less than keeping track of a reference.
  static constexpr std::size_t kSmallestShared = std::size_t{16} << 10;

  // Returns null if the system refuses to create a memfd.
  static std::shared_ptr<SharedArena> Make();

  explicit SharedArena(UniqueFd file) : file_(std::move(file)) {}
  ~SharedArena() override;

  // The memfd, which is sealed against shrinking.
  int file() const { return file_.get(); }

  // Allocates whole pages. Returns null for less than kSmallestShared, or if the file cannot grow.
  std::byte* Allocate(std::size_t size) override;
  // The bytes' place in the file is never used again, since a peer's GPU may have pinned it.
  bool Release(const Buffer& unused) override;
  // The bytes that all arenas of this process have allocated and not released.
  static std::uint64_t BytesInProcess();

  // Returns the offset of `bytes` in the file, or nothing if they are elsewhere or withdrawn.
  std::optional<std::uint64_t> OffsetOf(const Buffer& bytes) const;
  // Takes the bytes' pages out of the file for good. They keep their contents and addresses here,
  // and a peer that is still reading them sees no later change. A GPU that has pinned them goes on
  // using the file's pages, so they are of no more use to it.
  void Withdraw(const Buffer& bytes);
  bool IsWithdrawn(const Buffer& bytes) const;

 private:
  struct Chunk {
    std::size_t size;
    std::uint64_t offset;
  };

  std::byte* Reserve(std::size_t size);
  std::byte* AddChunk(std::size_t size);
  bool HasWithdrawnPage(const Buffer& bytes) const;
  std::uint64_t OffsetInChunk(std::byte* address) const;

  const UniqueFd file_;
  mutable std::mutex mutex_;
  std::map<std::byte*, Chunk> chunks_;
  std::uint64_t file_bytes_ = 0;
  std::atomic<std::uint64_t> allocated_bytes_ = 0;
  // The unused rest of the chunk that small allocations share.
  std::byte* next_ = nullptr;
  std::size_t left_ = 0;
  std::set<std::byte*> withdrawn_pages_;
};

}  // namespace kvstore
