#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvstore/buffer.h"

namespace kvstore {

// A snapshot of all that a Parameter holds, which a primary sends to a follower or writes to a
// checkpoint. Its buffers are shared and unchanging, so it may pass to another thread. An array
// that does not exist has null data.
struct BlockImage {
  // The value, in the key's type.
  Buffer value;
  // For the half types, the value in float32, so that small updates add up.
  Buffer master;
  // The optimizer's arrays by slot, in the compute type.
  std::vector<Buffer> state;
  // The optimizer that made the state, or "" if none has run, and how often it has.
  std::string rule;
  std::int64_t step = 0;
};

}  // namespace kvstore
