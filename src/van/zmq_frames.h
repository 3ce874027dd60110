#pragma once

#include <cstddef>
#include <string>
#include <zmq.hpp>

#include "absl/container/inlined_vector.h"
#include "kvstore/van.h"

// Encodes a Message as ZeroMQ frames, and decodes it. The zmq van calls it on its own thread, and
// libzmq's thread releases the bodies that were shared with it.
namespace kvstore {

// One ZeroMQ message. The first frame holds a ZmqKind and the header; any others hold the body.
using Frames = absl::InlinedVector<zmq::message_t, 2>;

// libzmq allocates whatever length a frame claims, so frames are capped and long bodies are cut.
inline constexpr std::size_t kMaxFrameBytes = Message::kMaxHeaderBytes + 1;

enum class ZmqKind : char {
  kMalformed = 0,
  kHello = 'H',  // A dialer's first message.
  kMessage = 'M',
  kProbe = 'P',    // From the listener, to test whether the peer is still connected.
  kGoodbye = 'G',  // From the listener, because a ROUTER cannot close one connection.
};

Frames SignalFrames(ZmqKind kind);
// Shares a large body with libzmq until it has been sent.
Frames MessageFrames(const Message& message);

ZmqKind ZmqKindOf(const Frames& frames);

// These take the frames of a kMessage.
std::string HeaderOf(const Frames& frames);
std::size_t BodySizeOf(const Frames& frames);
// Returns the body: in `placed`, or if that is empty, without a copy where possible. Throws Error
// without memory.
Buffer TakeBody(Frames frames, Buffer placed);

}  // namespace kvstore
