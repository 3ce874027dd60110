#include <cerrno>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/thread.h"
#include "glog/logging.h"
#include "van/catalog.h"
#include "van/incoming_body.h"
#include "van/zmq_dialer.h"
#include "van/zmq_listener.h"

namespace kvstore {
namespace {

constexpr int kMessagesPerPoll = 256;
constexpr std::size_t kBytesPerPoll = std::size_t{2} << 20;

// libzmq mallocs each frame that it receives. glibc would give that memory back to the kernel at
// once and fault it in again, unless it has seen a larger block freed; it learns up to 32 MiB.
void RaiseMallocThreshold() {
  static std::once_flag once;
  std::call_once(once, [] {
    void* volatile block = std::malloc(std::size_t{31} << 20);
    std::free(block);
  });
}

// libzmq starts and stops libpgm's global state with each context, and takes no lock for that.
class Context : public zmq::context_t {
 public:
  Context() : zmq::context_t(Make()) {}
  ~Context() {
    const std::lock_guard lock(mutex_);
    close();
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

 private:
  // libzmq aborts if it cannot start its two threads, so start two first. It reuses their stacks.
  static void RequireTwoThreads() {
    std::thread first = StartThread([] {});
    const absl::Status second = Catching([] { StartThread([] {}).join(); });
    first.join();
    ThrowIfError(second);
  }

  static zmq::context_t Make() {
    const std::lock_guard lock(mutex_);
    RequireTwoThreads();
    try {
      zmq::context_t context;
      // With its monitor, a connection takes three sockets, so allow as many as possible.
      context.set(zmq::ctxopt::max_sockets, context.get(zmq::ctxopt::socket_limit));
      // Asking for a socket, even of no type, starts the threads while the room is still there.
      if (zmq_socket(context.handle(), -1) == nullptr && errno != EINVAL) throw zmq::error_t();
      return context;
    } catch (const zmq::error_t& error) {
      ThrowExhausted("start ZeroMQ", error.num());
    }
  }

  static inline std::mutex mutex_;
};

// Sockets fill the inbox and the receiver is called from that, so it cannot pull a socket away
// while it is being read.
class ZmqVan final : public Van {
 public:
  explicit ZmqVan(const std::string& secret) {
    if (!secret.empty()) keys_.emplace(secret);
  }

  std::string Listen(const std::string& address) override {
    CHECK(!listener_) << "Listen was called twice";
    if (keys_ && !zap_handler_) zap_handler_.emplace(context_, keys_->dialer.public_key);
    listener_tag_ = NewId();
    listener_.emplace(context_, keys_, poller_, listener_tag_, address, [this] { return NewId(); });
    unchecked_.insert(listener_tag_);
    return listener_->address();
  }

  Connection Connect(const std::string& address) override {
    const Connection connection = NewId();
    try {
      dialers_.emplace(connection,
                       std::make_unique<ZmqDialer>(context_, keys_, poller_, connection, address));
      unchecked_.insert(connection);
    } catch (const Error& error) {
      inbox_.push_back({.connection = connection, .loss = error.what()});
    }
    return connection;
  }

  void Send(Connection to, Message message) override {
    if (const auto dialer = dialers_.find(to); dialer != dialers_.end()) {
      dialer->second->Send(MessageFrames(message));
      unchecked_.insert(to);
    } else if (listener_) {
      listener_->Send(to, MessageFrames(message));
      unchecked_.insert(listener_tag_);
    }
  }

  void Disconnect(Connection connection) override {
    if (dialers_.erase(connection) == 0 && listener_) {
      listener_->Disconnect(connection);
      unchecked_.insert(listener_tag_);
    }
    std::erase_if(inbox_, [&](const Arrival& arrival) { return arrival.connection == connection; });
    if (delivering_ == connection) delivering_.reset();
  }

  bool Poll(Receiver& receiver) override {
    if (inbox_.empty()) CheckSockets();
    int count = 0;
    std::size_t bytes = 0;
    for (; !inbox_.empty() && count < kMessagesPerPoll && bytes < kBytesPerPoll; ++count) {
      Arrival arrival = std::move(inbox_.front());
      inbox_.pop_front();
      if (arrival.frames.empty()) {
        receiver.OnLost(arrival.connection, arrival.loss);
      } else {
        bytes += BodySizeOf(arrival.frames);
        Deliver(arrival.connection, std::move(arrival.frames), receiver);
      }
    }
    return count > 0;
  }

  int PrepareToSleep() override {
    if (inbox_.empty() && !unchecked_.empty()) CheckSockets();
    return inbox_.empty() && unchecked_.empty() ? poller_.fd() : -1;
  }

 private:
  std::uint64_t NewId() { return ++last_id_; }

  void CheckSockets() {
    for (const Poller::Tag tag : poller_.Ready()) unchecked_.insert(tag);
    if (!unchecked_.empty())
      absl::erase_if(unchecked_, [&](Poller::Tag tag) { return Drain(tag); });
  }

  // Returns false if the socket has more.
  bool Drain(Poller::Tag tag) {
    if (listener_ && tag == listener_tag_) return !listener_->Collect(inbox_);
    const auto dialer = dialers_.find(tag);
    if (dialer == dialers_.end()) return true;
    const ZmqDialer::State state = dialer->second->Collect(inbox_);
    if (state == ZmqDialer::State::kLost) dialers_.erase(dialer);
    return state != ZmqDialer::State::kHasMore;
  }

  void Deliver(Connection from, Frames frames, Receiver& receiver) {
    Message message = {.header = HeaderOf(frames)};
    if (const std::size_t size = BodySizeOf(frames); size > 0) {
      delivering_ = from;
      Buffer placed = CheckPlaced(receiver.Place(from, message.header, size), size);
      if (!delivering_) return;
      const absl::Status taken =
          Catching([&] { message.body = TakeBody(std::move(frames), std::move(placed)); });
      if (!taken.ok()) {
        Disconnect(from);
        receiver.OnLost(from, std::string(taken.message()));
        return;
      }
    }
    receiver.OnMessage(from, std::move(message));
  }

  // The context is destroyed last, which waits until libzmq's thread has dropped every body.
  Context context_;
  std::optional<CurveKeys> keys_;
  std::optional<ZapHandler> zap_handler_;
  Poller poller_;
  std::uint64_t last_id_ = 0;
  std::optional<ZmqListener> listener_;
  Poller::Tag listener_tag_ = 0;
  absl::flat_hash_map<Connection, std::unique_ptr<ZmqDialer>> dialers_;
  // Sockets that may have news which the poller will not report.
  absl::flat_hash_set<Poller::Tag> unchecked_;
  Inbox inbox_;
  std::optional<Connection> delivering_;  // Reset if Place disconnects it.
};

}  // namespace

std::unique_ptr<Van> MakeZmqVan(const std::string& secret) {
  RaiseMallocThreshold();
  return std::make_unique<ZmqVan>(secret);
}

}  // namespace kvstore
