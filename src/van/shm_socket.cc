#include "van/shm_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/close_on_fork.h"
#include "base/status.h"
#include "van/dialing.h"
#include "van/poller.h"

namespace kvstore {
namespace {

// This byte is sent with the file. Change it when the layout of rings or messages changes.
constexpr char kLayoutVersion = 2;

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

UniqueFd OpenSocket() {
  UniqueFd opened = AdoptOrThrow(socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0), "a Unix socket");
  CloseOnFork(opened.get());
  return opened;
}

class AbstractAddress {
 public:
  // Names come from peers. The prefix keeps them away from other programs' sockets.
  explicit AbstractAddress(const std::string& name) {
    const std::string path = ("kvstore/" + name).substr(0, sizeof(address_.sun_path) - 1);
    std::ranges::copy(path, address_.sun_path + 1);
    size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + path.size());
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const { return size_; }

 private:
  sockaddr_un address_ = {.sun_family = AF_UNIX};
  socklen_t size_;
};

// A message for sendmsg or recvmsg, with one byte and room for one descriptor.
struct FdMessage {
  char version = kLayoutVersion;
  iovec payload = {.iov_base = &version, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  // The control length leaves out the padding, where the kernel would put a second descriptor.
  msghdr header = {.msg_iov = &payload,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};

  // Returns the descriptor that a received message has brought, if any.
  UniqueFd TakeFile() {
    int received = -1;
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS &&
        rights->cmsg_len == CMSG_LEN(sizeof(received))) {
      std::memcpy(&received, CMSG_DATA(rights), sizeof(received));
    }
    UniqueFd file(received);
    CloseOnFork(received);
    return file;
  }
};

bool IsSameUser(int socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

[[noreturn]] void ThrowUnreachable(const std::string& cause) {
  throw Error(ErrorCode::kUnavailable,
              absl::StrCat("cannot reach the peer through shared memory: ", cause,
                           ". It must be running on this host, in this network namespace and as "
                           "this user."));
}

}  // namespace

std::shared_ptr<ShmSocket> ShmSocket::Connect(const std::string& name) {
  UniqueFd socket = OpenSocket();
  const AbstractAddress address(name);
  if (TEMP_FAILURE_RETRY(connect(socket.get(), address.get(), address.size())) != 0) {
    ThrowUnreachable(ErrnoText(errno));
  }
  if (!IsSameUser(socket.get())) ThrowUnreachable("it belongs to another user");
  return std::make_shared<ShmSocket>(std::move(socket));
}

void ShmSocket::SendFile(int file) {
  FdMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(file));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  if (TEMP_FAILURE_RETRY(sendmsg(fd(), &message.header, MSG_NOSIGNAL)) < 0) {
    ThrowUnreachable(ErrnoText(errno));
  }
}

std::optional<UniqueFd> ShmSocket::ReceiveFile() {
  FdMessage message;
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC));
  if (size < 0 && errno == EAGAIN) return {};
  UniqueFd file = size > 0 ? message.TakeFile() : UniqueFd();
  if (!file.valid() || message.version != kLayoutVersion) {
    throw Error(ErrorCode::kFailedPrecondition,
                "no usable shared memory came from the peer. Run one version of kvstore on every "
                "node, and check the limit on open files (ulimit -n).");
  }
  return file;
}

ssize_t ShmSocket::ReceiveWakeups() {
  std::array<char, 256> wakeups;
  FdMessage message;
  message.payload = {wakeups.data(), wakeups.size()};
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC));
  if (UniqueFd file = size > 0 ? message.TakeFile() : UniqueFd(); file.valid())
    later_file_ = std::move(file);
  return size;
}

bool ShmSocket::Drain() {
  const ssize_t size = ReceiveWakeups();
  return size > 0 || (size < 0 && errno == EAGAIN);
}

UniqueFd ShmSocket::TakeLaterFile() {
  // The bound is more than the socket holds, and stops a peer that never ceases to send.
  for (int i = 0; i < 4096 && !later_file_.valid() && ReceiveWakeups() > 0; ++i) {
  }
  return std::move(later_file_);
}

void ShmSocket::WakePeer() {
  const std::lock_guard lock(mutex_);
  // If this fails, the peer has wake-up bytes unread or is gone.
  if (socket_.valid()) TEMP_FAILURE_RETRY(send(fd(), "", 1, MSG_NOSIGNAL));
}

void ShmSocket::Close() {
  const std::lock_guard lock(mutex_);
  socket_ = UniqueFd();
}

std::string RandomShmName() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

ShmListener::ShmListener(const std::string& name) : socket_(OpenSocket()), spare_(OpenSocket()) {
  const AbstractAddress address(name);
  if (bind(fd(), address.get(), address.size()) != 0 || listen(fd(), kListenBacklog) != 0) {
    throw Error(ErrorCode::kUnavailable,
                absl::StrCat("cannot listen on a Unix socket: ", ErrnoText(errno),
                             ". Set KVSTORE_SHM=0 to do without shared memory."));
  }
}

std::shared_ptr<ShmSocket> ShmListener::Accept() {
  const auto accept_one = [this] {
    return static_cast<int>(TEMP_FAILURE_RETRY(accept4(fd(), nullptr, nullptr, kSocketFlags)));
  };
  UniqueFd peer(accept_one());
  if (!peer.valid() && (errno == EMFILE || errno == ENFILE)) {
    // Left in the queue, the peer would wait in silence and keep us from sleeping.
    spare_ = UniqueFd();
    if (const int unwanted = accept_one(); unwanted >= 0) close(unwanted);
    spare_ = UniqueFd(socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0));
  }
  if (!peer.valid() || !IsSameUser(peer.get())) return nullptr;
  CloseOnFork(peer.get());
  return std::make_shared<ShmSocket>(std::move(peer));
}

}  // namespace kvstore
