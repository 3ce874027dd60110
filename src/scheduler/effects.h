#pragma once

#include <memory>
#include <string>
#include <vector>

#include "node/event_loop.h"

namespace kvstore {

// A message for one node. What many nodes get is encoded once, since a map grows with their number.
struct Envelope {
  using Shared = std::shared_ptr<const std::string>;
  static Shared Share(const proto::Control& part) {
    return std::make_shared<std::string>(part.SerializeAsString());
  }

  // Protobuf merges messages that follow each other.
  Message Encoded() const {
    Message message = Encode(own);
    if (shared) message.header += *shared;
    return message;
  }

  Peer to;
  proto::Control own;
  Shared shared;
};

// What the scheduler's logic wants done.
struct SchedulerEffects {
  std::vector<Envelope> messages;
  std::vector<std::string> warnings;
  std::vector<std::string> notices;
};

}  // namespace kvstore
