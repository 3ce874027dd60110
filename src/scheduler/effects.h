#pragma once

#include <string>
#include <utility>
#include <vector>

#include "node/event_loop.h"

namespace kvstore {

// What the scheduler's logic wants done.
struct SchedulerEffects {
  std::vector<std::pair<Peer, proto::Control>> messages;
  std::vector<std::string> warnings;
  std::vector<std::string> news;
};

}  // namespace kvstore
