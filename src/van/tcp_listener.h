#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/rare_log.h"
#include "van/pending_connections.h"
#include "van/poller.h"
#include "van/tcp_socket.h"
#include "van/tcp_wire.h"

namespace kvstore {

// Accepts and welcomes connections on a thread of its own, and hands each to its lane's tcp van
// when the peer first sends. So a node that is too busy to poll can still be probed, however often:
// left to the kernel, the probes would fill its backlog, and the node would seem to be cut off.
class TcpListener {
 public:
  // The accepted connections that one lane has yet to take. Each has data to read. Thread-safe.
  class AcceptQueue {
   public:
    // Throws Error.
    AcceptQueue();

    // A descriptor that is readable while the queue is not empty.
    int fd() const { return event_.get(); }
    // Whether the queue has a connection. Makes no system call.
    bool any() const { return any_.load(std::memory_order_relaxed); }
    void Add(TcpSocket socket);
    std::vector<TcpSocket> Take();

   private:
    std::mutex mutex_;
    std::vector<TcpSocket> sockets_;
    std::atomic<bool> any_ = false;
    UniqueFd event_;
  };

  // `first_lane` is open from the start. Throws Error.
  TcpListener(const std::string& address, const std::shared_ptr<AcceptQueue>& first_lane);
  ~TcpListener();
  TcpListener(const TcpListener&) = delete;
  TcpListener& operator=(const TcpListener&) = delete;

  const std::string& address() const { return address_; }

  // The lane's connections go to `queue` while that lives.
  void OpenLane(int lane, const std::shared_ptr<AcceptQueue>& queue);

 private:
  struct SilentPeer {
    SilentPeer(TcpSocket accepted, Poller& poller);

    TcpSocket socket;
    std::optional<Poller::Watch> watch;
  };

  void Run();
  void Accept();
  void Reject();
  void CheckSilent(Poller::Tag tag);

  TcpSocket socket_;
  std::string address_;
  UniqueFd stop_event_;

  // Only the listener's thread uses these. A descriptor's poller tag is its number.
  Poller poller_;
  Poller::Watch socket_watch_;
  Poller::Watch stop_watch_;
  absl::flat_hash_map<Poller::Tag, std::unique_ptr<SilentPeer>> silent_;
  UniqueFd spare_;  // Closed to accept and reject a peer when descriptors have run out.
  PendingConnections pending_connections_ = PendingConnections::ForSilentPeers();
  RareLog refusals_{kRefusedConnection};

  std::mutex mutex_;
  std::array<std::weak_ptr<AcceptQueue>, kMostTcpLanes> lanes_;

  std::thread thread_;
};

}  // namespace kvstore
