#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "glog/logging.h"

namespace kvstore {

// Logs a recurring warning ever more rarely, so that unknown peers or malformed messages cannot
// fill the log. Listeners and the event loop each own one, and call it on their own thread.
class RareLog {
 public:
  explicit RareLog(const char* event) : event_(event) {}

  void Note(std::string_view reason) {
    ++count_;
    LOG_IF(WARNING, count_ <= 8 || std::has_single_bit(count_))
        << event_ << " (" << count_ << " so far): " << reason;
  }

 private:
  const char* event_;
  std::uint64_t count_ = 0;
};

inline constexpr const char* kRefusedConnection = "refused a connection";

}  // namespace kvstore
