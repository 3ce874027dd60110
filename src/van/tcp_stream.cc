#include "van/tcp_stream.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kvstore/error.h"
#include "van/dialing.h"

namespace kvstore {
namespace {

constexpr std::size_t kPartsPerWrite = 192;
constexpr std::size_t kBytesPerWrite = std::size_t{2} << 20;

// Collects the iovecs for one write, leaving out the first `skipped` bytes.
class Gather {
 public:
  explicit Gather(std::size_t skipped) : skip_(skipped) {}

  bool full() const { return count_ == parts_.size() || size_ == kBytesPerWrite; }
  std::span<iovec> parts() { return std::span(parts_).first(count_); }

  void Add(void* data, std::size_t size) {
    const std::size_t skipped = std::min(skip_, size);
    skip_ -= skipped;
    size = std::min(size - skipped, kBytesPerWrite - size_);
    if (size == 0 || full()) return;
    parts_[count_++] = {static_cast<std::byte*>(data) + skipped, size};
    size_ += size;
  }

 private:
  std::size_t skip_;
  std::array<iovec, kPartsPerWrite> parts_;
  std::size_t count_ = 0;
  std::size_t size_ = 0;
};

std::span<const std::byte> TakeUpTo(std::size_t count, std::span<const std::byte>& bytes) {
  const std::span<const std::byte> taken = bytes.first(std::min(count, bytes.size()));
  bytes = bytes.subspan(taken.size());
  return taken;
}

}  // namespace

void TcpSender::Add(Message message) {
  // An overlong header must not wrap around to a length that the peer accepts.
  const std::size_t header_size = std::min(message.header.size(), Message::kMaxHeaderBytes + 1);
  const TcpPrefix prefix = {.header_size = static_cast<std::uint32_t>(header_size),
                            .body_size = message.body.size};
  queue_.push_back({prefix, std::move(message)});
  unsent_bytes_ += queue_.back().size();
}

TcpSocket::Moved TcpSender::WriteTo(TcpSocket& socket) {
  if (lane_byte_ != 0) {
    iovec part = {&lane_byte_, 1};
    if (const TcpSocket::Moved said = socket.Write({&part, 1}); said.bytes == 0) return said;
    lane_byte_ = 0;
  }
  Gather gather(front_offset_);
  for (auto& [prefix, message] : queue_) {
    gather.Add(&prefix, sizeof(prefix));
    gather.Add(message.header.data(), message.header.size());
    gather.Add(message.body.data, message.body.size);
    if (gather.full()) break;
  }
  const TcpSocket::Moved written = socket.Write(gather.parts());
  unsent_bytes_ -= written.bytes;
  front_offset_ += written.bytes;
  for (; !queue_.empty() && front_offset_ >= queue_.front().size(); queue_.pop_front()) {
    front_offset_ -= queue_.front().size();
  }
  return written;
}

std::span<std::byte> TcpAssembler::Room() {
  try {
    if (body_) return body_->Room();
  } catch (const Error& error) {
    fault_ = error.what();
    body_.reset();
  }
  return {};
}

std::size_t TcpAssembler::ReadAhead(std::size_t most) const {
  if (!last_body_placed_) return most;
  if (body_) return sizeof(prefix_);
  if (prefix_size_ < sizeof(prefix_)) return sizeof(prefix_) - prefix_size_;
  const std::size_t next_prefix = prefix_.body_size == 0 ? sizeof(prefix_) : 0;
  return std::min(most, prefix_.header_size - header_.size() + next_prefix);
}

std::optional<Message> TcpAssembler::Feed(std::span<const std::byte>& bytes, BodyPlacer place) {
  if (!fault_.empty() || !FeedPrefix(bytes) || !FeedHeader(bytes)) return {};
  Message message;
  if (const std::size_t size = prefix_.body_size; size > 0) {
    if (!body_) {
      Buffer placed = place(header_, size);
      last_body_placed_ = placed.size > 0;
      body_.emplace(size, std::move(placed), pool_);
    }
    if (!FeedBody(bytes)) return {};
    message.body = std::move(*body_).Take();
    body_.reset();
  }
  message.header = std::exchange(header_, {});
  prefix_size_ = 0;
  if (greetings_left_ > 0) --greetings_left_;
  return message;
}

bool TcpAssembler::FeedPrefix(std::span<const std::byte>& bytes) {
  const std::span<const std::byte> taken = TakeUpTo(sizeof(prefix_) - prefix_size_, bytes);
  std::ranges::copy(taken, reinterpret_cast<std::byte*>(&prefix_) + prefix_size_);
  prefix_size_ += taken.size();
  const bool complete = prefix_size_ == sizeof(prefix_);
  // The magic is initialised to the right value, so a foreign peer fails at its first wrong byte.
  if (prefix_.magic.front() == kZmqFirstByte) {
    fault_ =
        "the peer speaks ZeroMQ, and this process the tcp van. Check the address that it was "
        "given, and give every node the same KVSTORE_VAN.";
  } else if (prefix_.magic != kTcpMessage ||
             (complete && (prefix_.header_size > Message::kMaxHeaderBytes ||
                           prefix_.body_size > IncomingBody::kMaxBytes))) {
    fault_ =
        "the peer sent what is not a kvstore message. Check which program it is, and run one "
        "release of kvstore on every node.";
  } else if (complete && greetings_left_ > 0 &&
             (prefix_.header_size > greeting_bytes_ || prefix_.body_size > 0)) {
    fault_ = std::string("the peer sent data before it had shown a token. ") + kGiveTheSecret;
  }
  return complete && fault_.empty();
}

bool TcpAssembler::FeedHeader(std::span<const std::byte>& bytes) {
  const std::span<const std::byte> taken = TakeUpTo(prefix_.header_size - header_.size(), bytes);
  header_.append(reinterpret_cast<const char*>(taken.data()), taken.size());
  return header_.size() == prefix_.header_size;
}

bool TcpAssembler::FeedBody(std::span<const std::byte>& bytes) {
  try {
    bytes = body_->FillFrom(bytes);
  } catch (const Error& error) {
    fault_ = error.what();
    body_.reset();
  }
  return body_ && body_->complete();
}

}  // namespace kvstore
