#include "van/zmq_handshake_probe.h"

#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kvstore {
namespace {

// A signature and a major version, for which the peer gives its whole greeting.
constexpr std::array<char, 11> kGreetingStart = {'\xff', 0, 0, 0, 0, 0, 0, 0, 1, 0x7f, 3};
constexpr std::size_t kMechanismAt = 12;
constexpr std::size_t kMechanismEnd = 32;

}  // namespace

ZmqHandshakeProbe::ZmqHandshakeProbe(Endpoint address, const Endpoint& numeric, bool has_secret,
                                     Poller& poller, Poller::Tag tag)
    : address_(std::move(address)),
      has_secret_(has_secret),
      socket_(TcpSocket::Dial(numeric)),
      watch_(poller, socket_.fd(), tag),
      deadline_(poller, tag) {}

std::optional<std::string> ZmqHandshakeProbe::Advance() {
  std::array<char, kMechanismEnd> bytes;
  iovec room = {bytes.data(), bytes.size()};
  const TcpSocket::Moved read = socket_.Read({&room, 1});
  if (read.end == ECONNREFUSED) return NobodyListensAt(address_);
  if (greeting_.empty() && read.bytes > 0) {
    auto start = kGreetingStart;
    iovec part = {start.data(), start.size()};
    socket_.Write({&part, 1});
  }
  greeting_.append(bytes.data(), read.bytes);
  if (greeting_.size() >= kMechanismEnd) return Conclude();
  if (read.end || deadline_.Passed()) return StrangerAt(address_);
  return {};
}

std::string ZmqHandshakeProbe::Conclude() const {
  const std::string_view mechanism = greeting_.c_str() + kMechanismAt;
  const bool peer_has_secret = mechanism == "CURVE";
  if (greeting_.front() != kGreetingStart.front() ||
      !(peer_has_secret || (has_secret_ && mechanism == "NULL"))) {
    return StrangerAt(address_);
  }
  const char* cause = "the two ends have different secrets, and so may belong to different jobs. ";
  if (!has_secret_) cause = "a secret is needed, and this process has none. ";
  if (!peer_has_secret) cause = "this process has a secret, and the other end has none. ";
  return absl::StrCat(cause, kGiveTheSecret);
}

}  // namespace kvstore
