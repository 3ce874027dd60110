#pragma once

#include <memory>
#include <string>
#include <vector>

#include "node/event_loop.h"

// The output of the scheduler's logic. A coordinator's parts append to it, and SchedulerLoop takes
// it and carries it out at the end of each turn, all on the scheduler's loop thread.
namespace kvstore {

// A message for one node. What many nodes get is encoded once, since a map grows with their number.
struct Envelope {
  using Shared = std::shared_ptr<const std::string>;
  static Shared Share(const proto::Control& part) {
    return std::make_shared<std::string>(part.SerializeAsString());
  }

  // Concatenated protobuf messages parse as their merge, so the shared part is simply appended.
  Message Encoded() const {
    Message message = Encode(own);
    if (shared) message.header += *shared;
    return message;
  }

  Peer to;
  proto::Control own;
  Shared shared;
};

struct SchedulerEffects {
  std::vector<Envelope> messages;
  std::vector<std::string> warnings;
  std::vector<std::string> notices;
};

}  // namespace kvstore
