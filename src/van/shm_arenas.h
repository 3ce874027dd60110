#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "base/shared_arena.h"
#include "van/shm_socket.h"

// Zero-copy bodies for the shm van. A body that lies in its sender's SharedArena is lent: the
// message carries only its offset, and the receiver maps the arena. ShmSender and ShmReceiver use
// these classes, on the van's thread.
namespace kvstore {

// Longer bodies are copied through the ring.
inline constexpr std::size_t kLongestLentBody = std::size_t{1} << 20;

// The sender's side of one connection.
class ArenaLender {
 public:
  // `arena` may be null.
  ArenaLender(std::shared_ptr<SharedArena> arena, std::shared_ptr<ShmSocket> socket)
      : arena_(std::move(arena)), socket_(std::move(socket)) {}
  // Withdraws the bodies still on loan: a peer that is only suspended must not read later contents.
  ~ArenaLender();
  ArenaLender(const ArenaLender&) = delete;
  ArenaLender& operator=(const ArenaLender&) = delete;

  // Returns the body's offset in the arena, or nothing if it cannot be lent.
  std::optional<std::uint64_t> OffsetOf(const Buffer& body);
  // Keeps `body` alive until the peer has released the ring up to `position`.
  void Lend(Buffer body, std::uint64_t position);
  bool has_loans() const { return !loans_.empty(); }
  void EndLoansUpTo(std::uint64_t position);

 private:
  struct Loan {
    Buffer body;
    std::uint64_t position;
  };

  std::shared_ptr<SharedArena> arena_;
  std::shared_ptr<ShmSocket> socket_;
  bool peer_has_file_ = false;
  std::deque<Loan> loans_;
  std::size_t lent_bytes_ = 0;
};

// The receiver's side of one connection, which maps the peer's arena.
class ArenaView {
 public:
  explicit ArenaView(std::shared_ptr<ShmSocket> socket) : socket_(std::move(socket)) {}

  // Returns a read-only view whose owner keeps the mapping, or nothing if there is no room to map
  // the bytes, which Read can then copy. Throws Error if the arena has no such bytes.
  std::optional<Buffer> At(std::uint64_t offset, std::size_t size);
  // Fills `target` with bytes for which At has not thrown. Throws Error.
  void Read(std::uint64_t offset, const Buffer& target) const;

 private:
  struct Windows;

  std::shared_ptr<ShmSocket> socket_;
  std::shared_ptr<Windows> windows_;
};

}  // namespace kvstore
