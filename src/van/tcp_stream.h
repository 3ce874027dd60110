#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <span>
#include <string>

#include "kvstore/van.h"
#include "van/incoming_body.h"
#include "van/tcp_socket.h"
#include "van/tcp_wire.h"

// Frames messages on a TCP connection, as tcp_wire.h describes. The tcp van has a sender and an
// assembler for each connection, and uses them on its own thread.
namespace kvstore {

// Queues messages, and writes many of them in one system call, without copying them.
class TcpSender {
 public:
  TcpSender() = default;
  // A dialer uses this constructor, so that the lane's byte precedes its first message.
  explicit TcpSender(int lane) : lane_byte_(lane > 0 ? kTcpLaneByte + lane : 0) {}

  void Add(Message message);

  std::size_t unsent_bytes() const { return unsent_bytes_; }

  // Writes a bounded amount. The queue must not be empty.
  TcpSocket::Moved WriteTo(TcpSocket& socket);

 private:
  struct Entry {
    std::size_t size() const { return sizeof(prefix) + message.header.size() + message.body.size; }

    TcpPrefix prefix;
    Message message;
  };

  // The lane's byte, or 0 if there is none or it has been written.
  std::uint8_t lane_byte_ = 0;
  std::deque<Entry> queue_;
  std::size_t front_offset_ = 0;
  std::size_t unsent_bytes_ = 0;
};

// Reassembles messages from a connection's bytes, wherever the reads have cut them.
class TcpAssembler {
 public:
  // `pool` outlives this, and supplies the bodies that are not placed.
  explicit TcpAssembler(BufferPool& pool) : pool_(pool) {}

  // The next `count` messages must have no body, and at most `bytes` of header.
  void ExpectGreetings(int count, std::size_t bytes) {
    greetings_left_ = count;
    greeting_bytes_ = bytes;
  }

  // Returns where the next bytes can be read directly: the rest of the current body, if any.
  std::span<std::byte> Room();
  // How many bytes to read beyond Room(), at most `most`, and then pass to Feed. While bodies are
  // being placed, it stops short of the next body, which would otherwise need an extra copy.
  std::size_t ReadAhead(std::size_t most) const;
  void NoteFilled(std::size_t count) {
    if (body_) body_->NoteFilled(count);
  }

  // Consumes `bytes` until it has a whole message or they run out.
  std::optional<Message> Feed(std::span<const std::byte>& bytes, BodyPlacer place);

  // Why the stream is unusable, or empty. After a fault, Feed returns no more messages.
  const std::string& fault() const { return fault_; }

 private:
  // These return whether their part is complete.
  bool FeedPrefix(std::span<const std::byte>& bytes);
  bool FeedHeader(std::span<const std::byte>& bytes);
  bool FeedBody(std::span<const std::byte>& bytes);

  BufferPool& pool_;
  TcpPrefix prefix_;
  std::size_t prefix_size_ = 0;
  std::string header_;
  std::optional<IncomingBody> body_;
  bool last_body_placed_ = false;
  std::string fault_;
  int greetings_left_ = 0;
  std::size_t greeting_bytes_ = 0;
};

}  // namespace kvstore
