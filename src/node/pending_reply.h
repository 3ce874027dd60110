#pragma once

#include <future>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "node/event_loop.h"

namespace kvstore {

// Lets another thread wait for the reply to a request that an event loop makes for it. The loop
// keeps the deadline.
class PendingReply {
 public:
  // Call this once, and pass the result on to EventLoop::Request.
  EventLoop::ReplyCallback MakeCallback() {
    auto promise = std::make_shared<std::promise<absl::StatusOr<proto::Control>>>();
    future_ = promise->get_future();
    return
        [promise](absl::StatusOr<proto::Control> reply) { promise->set_value(std::move(reply)); };
  }

  // kCancelled if the request was dropped, because the peer was lost or the loop has ended.
  absl::StatusOr<proto::Control> Take() {
    try {
      return future_.get();
    } catch (const std::future_error&) {
      return absl::CancelledError("the request was dropped");
    }
  }

 private:
  std::future<absl::StatusOr<proto::Control>> future_;
};

}  // namespace kvstore
