#include "van/zmq_frames.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

#include "base/memory.h"
#include "van/incoming_body.h"

namespace kvstore {
namespace {

// Below this, copying costs less than sharing's two allocations.
constexpr std::size_t kMinSharedBytes = 4096;

// Keeps a body alive until libzmq's thread has sent it.
struct SharedBody {
  std::shared_ptr<void> owner;
  // libzmq orders the hand-over too, but out of ThreadSanitizer's sight.
  std::atomic<bool> handed_over = false;
};

void ReleaseSharedBody(void* /*data*/, void* hint) {
  const std::unique_ptr<SharedBody> shared(static_cast<SharedBody*>(hint));
  shared->handed_over.load(std::memory_order_acquire);
}

zmq::message_t BodyFrame(const Buffer& body, std::size_t offset, std::size_t size) {
  if (size < kMinSharedBytes) return {body.data + offset, size};
  auto shared = std::make_unique<SharedBody>();
  shared->owner = body.owner;
  zmq::message_t frame(body.data + offset, size, &ReleaseSharedBody, shared.get());
  shared.release()->handed_over.store(true, std::memory_order_release);
  return frame;
}

zmq::message_t FirstFrame(ZmqKind kind, const std::string& header) {
  zmq::message_t frame(1 + header.size());
  *frame.data<ZmqKind>() = kind;
  std::ranges::copy(header, frame.data<char>() + 1);
  return frame;
}

}  // namespace

Frames SignalFrames(ZmqKind kind) {
  Frames frames;
  frames.push_back(FirstFrame(kind, ""));
  return frames;
}

Frames MessageFrames(const Message& message) {
  Frames frames;
  frames.push_back(FirstFrame(ZmqKind::kMessage, message.header));
  const Buffer& body = message.body;
  for (std::size_t offset = 0; offset < body.size; offset += kMaxFrameBytes) {
    frames.push_back(BodyFrame(body, offset, std::min(kMaxFrameBytes, body.size - offset)));
  }
  return frames;
}

ZmqKind ZmqKindOf(const Frames& frames) {
  if (frames.empty() || frames.front().empty() || frames.front().size() > kMaxFrameBytes)
    return ZmqKind::kMalformed;
  return *frames.front().data<ZmqKind>();
}

std::string HeaderOf(const Frames& frames) {
  return {frames.front().data<char>() + 1, frames.front().size() - 1};
}

std::size_t BodySizeOf(const Frames& frames) {
  std::size_t size = 0;
  for (const zmq::message_t& frame : std::span(frames).subspan(1)) size += frame.size();
  return size;
}

Buffer TakeBody(Frames frames, Buffer placed) {
  if (placed.size == 0 && frames.size() == 2) {
    auto frame = std::make_shared<zmq::message_t>(std::move(frames.back()));
    // Small frames lie wherever they fell in libzmq's read buffer.
    if (reinterpret_cast<std::uintptr_t>(frame->data()) % IncomingBody::kAlignment == 0) {
      return {frame->data<std::byte>(), frame->size(), frame};
    }
    frames.back() = std::move(*frame);
  }
  Buffer body = placed.size > 0 ? std::move(placed) : AllocateBuffer(BodySizeOf(frames));
  std::byte* next = body.data;
  for (zmq::message_t& frame : std::span(frames).subspan(1)) {
    next = std::copy_n(frame.data<std::byte>(), frame.size(), next);
    frame.rebuild();  // Frees the frame, so that a huge body is never in memory twice.
  }
  return body;
}

}  // namespace kvstore
