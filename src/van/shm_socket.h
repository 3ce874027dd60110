#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/unique_fd.h"

namespace kvstore {

// The Unix socket beside an shm connection's rings. It passes the rings' memfd once, and perhaps
// later each side's arena. After that it is the doorbell, and its closing shows that the peer is
// gone. The shm van calls it on its own thread, and no call blocks.
class ShmSocket {
 public:
  // Throws Error unless a process of this user listens at `name`.
  static std::shared_ptr<ShmSocket> Connect(const std::string& name);

  explicit ShmSocket(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  // These throw Error. ReceiveFile returns nothing while the file is on its way.
  void SendFile(int file);
  std::optional<UniqueFd> ReceiveFile();

  // Discards the wake-up bytes that the peer has sent. Returns false if the peer has closed.
  bool Drain();
  // Returns the descriptor that the peer has sent among its wake-up bytes, if there is one.
  UniqueFd TakeLaterFile();

  // Wakes the peer. Any thread may call this, unlike the rest. Does nothing after Close.
  void WakePeer();
  void Close();

 private:
  // Reads some wake-up bytes, and keeps any descriptor among them. Returns what recv does.
  ssize_t ReceiveWakeups();

  std::mutex mutex_;  // Keeps the doorbell from using a closed and reused descriptor.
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

  // Returns null if no peer is waiting, or if the one that was has been rejected.
  std::shared_ptr<ShmSocket> Accept();

 private:
  UniqueFd socket_;
  UniqueFd spare_;  // Closed to accept and reject a peer when descriptors have run out.
};

}  // namespace kvstore
