#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/unique_fd.h"

namespace kvstore {

// The Unix socket beside a connection's rings. It carries the rings' file once, and perhaps later
// each side's arena. Otherwise it is the doorbell, and its closing tells that the peer is gone. No
// call blocks.
class ShmSocket {
 public:
  // Throws Error unless a process of this user listens at `name`.
  static std::shared_ptr<ShmSocket> Connect(const std::string& name);

  explicit ShmSocket(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  // These throw Error. ReceiveFile returns nothing while the file is on its way.
  void SendFile(int file);
  std::optional<UniqueFd> ReceiveFile();

  // Swallows the peer's rings. Returns false if it has closed.
  bool Drain();
  // One that the peer has sent among its rings, if any.
  UniqueFd TakeLaterFile();

  // The only call that any thread may make. Does nothing after Close.
  void Ring();
  void Close();

 private:
  // Returns as recv does.
  ssize_t ReceiveRings();

  std::mutex mutex_;  // Keeps Ring from a descriptor that was closed and reused.
  UniqueFd socket_;
  UniqueFd later_file_;
};

std::string RandomShmName();

// Listens at a name in the abstract namespace, which leaves nothing on disk.
class ShmListener {
 public:
  // Throws Error.
  explicit ShmListener(const std::string& name);

  int fd() const { return socket_.get(); }

  // Null if nobody waits, or the one who did was turned away.
  std::shared_ptr<ShmSocket> Accept();

 private:
  UniqueFd socket_;
  UniqueFd spare_;  // Given up to turn a peer away when descriptors have run out.
};

}  // namespace kvstore
