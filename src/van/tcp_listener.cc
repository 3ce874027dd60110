#include "van/tcp_listener.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "base/status.h"
#include "base/thread.h"
#include "van/address.h"

namespace kvstore {
namespace {

// The pause after a failed accept that leaves the peer in the kernel's queue.
constexpr std::chrono::milliseconds kShortagePause{10};

int OpenEvent() { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }

UniqueFd MakeEvent() { return AdoptOrThrow(OpenEvent(), "an event descriptor"); }

UniqueFd AcceptFrom(const TcpSocket& listener) {
  return UniqueFd(accept4(listener.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

// Ignores the result: a new connection has room for four bytes, and a read reveals a closed one.
void SendMagic(TcpSocket& socket, TcpMagic magic) {
  iovec part = {magic.data(), magic.size()};
  socket.Write({&part, 1});
}

}  // namespace

TcpListener::SilentPeer::SilentPeer(TcpSocket accepted, Poller& poller)
    : socket(std::move(accepted)), watch(std::in_place, poller, socket.fd(), socket.fd()) {}

TcpListener::AcceptQueue::AcceptQueue() : event_(MakeEvent()) {}

void TcpListener::AcceptQueue::Add(TcpSocket socket) {
  const std::lock_guard lock(mutex_);
  sockets_.push_back(std::move(socket));
  any_ = true;
  eventfd_write(event_.get(), 1);
}

std::vector<TcpSocket> TcpListener::AcceptQueue::Take() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(event_.get(), &count);
  any_ = false;
  return std::exchange(sockets_, {});
}

TcpListener::TcpListener(const std::string& address, const std::shared_ptr<AcceptQueue>& first_lane)
    : socket_(TcpSocket::Listen(ParseListenAddress(address))),
      address_(socket_.LocalAddress().ToString()),
      stop_event_(MakeEvent()),
      socket_watch_(poller_, socket_.fd(), socket_.fd()),
      stop_watch_(poller_, stop_event_.get(), stop_event_.get()),
      spare_(MakeEvent()),
      lanes_{first_lane} {
  thread_ = StartThread([this] { Run(); });
}

TcpListener::~TcpListener() {
  eventfd_write(stop_event_.get(), 1);
  thread_.join();
}

void TcpListener::OpenLane(int lane, const std::shared_ptr<AcceptQueue>& queue) {
  const std::lock_guard lock(mutex_);
  lanes_.at(lane) = queue;
}

void TcpListener::Run() {
  while (true) {
    pollfd any = {.fd = poller_.fd(), .events = POLLIN};
    poll(&any, 1, -1);
    for (const Poller::Tag tag : poller_.Ready()) {
      if (std::cmp_equal(tag, stop_event_.get())) return;
      const absl::Status status =
          Catching([&] { std::cmp_equal(tag, socket_.fd()) ? Accept() : CheckSilent(tag); });
      if (!status.ok()) refusals_.Note(std::string(status.message()));
    }
  }
}

void TcpListener::Accept() {
  if (!spare_.valid()) spare_ = UniqueFd(OpenEvent());
  UniqueFd accepted = AcceptFrom(socket_);
  if (!accepted.valid()) {
    const int error_number = errno;
    if (error_number == EAGAIN || error_number == ECONNABORTED) return;
    if ((error_number == EMFILE || error_number == ENFILE) && spare_.valid()) {
      Reject();
    } else {
      std::this_thread::sleep_for(kShortagePause);
    }
    ThrowExhausted("accept it", error_number);
  }
  auto silent = std::make_unique<SilentPeer>(TcpSocket(std::move(accepted)), poller_);
  silent->socket.Tune();
  SendMagic(silent->socket, kTcpWelcome);
  const Poller::Tag tag = silent->socket.fd();
  silent_.emplace(tag, std::move(silent));
  if (const std::optional<Poller::Tag> oldest = pending_connections_.Enter(tag)) {
    silent_.erase(*oldest);
    refusals_.Note(PendingConnections::kFull);
  }
}

void TcpListener::Reject() {
  spare_ = UniqueFd();
  if (UniqueFd accepted = AcceptFrom(socket_); accepted.valid()) {
    TcpSocket unwanted(std::move(accepted));
    SendMagic(unwanted, kTcpOutOfDescriptors);
  }
  spare_ = UniqueFd(OpenEvent());
}

void TcpListener::CheckSilent(Poller::Tag tag) {
  const auto found = silent_.find(tag);
  // The connection was closed to make room for another after the poller had reported it.
  if (found == silent_.end()) return;
  SilentPeer& silent = *found->second;
  std::uint8_t first = 0;
  iovec part = {&first, 1};
  const TcpSocket::Moved peeked = silent.socket.Read({&part, 1}, MSG_PEEK);
  if (peeked.bytes > 0) {
    silent.watch.reset();
    const bool names_lane = first > kTcpLaneByte && first < kTcpLaneByte + kMostTcpLanes;
    const int lane = names_lane ? first - kTcpLaneByte : 0;
    const std::lock_guard lock(mutex_);
    std::shared_ptr<AcceptQueue> queue = lanes_[lane].lock();
    if (queue && names_lane) silent.socket.Read({&part, 1});
    // If this node lacks the lane, lane 0 gets the connection, and refuses it as malformed.
    if (!queue) queue = lanes_.front().lock();
    if (queue) queue->Add(std::move(silent.socket));
  }
  if (peeked.bytes == 0 && !peeked.end) return;
  silent_.erase(found);
  pending_connections_.Leave(tag);
}

}  // namespace kvstore
