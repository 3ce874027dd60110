#pragma once

#include <cstdint>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/config.h"
#include "protocol/control.h"
#include "protocol/key_spec.h"

namespace kvstore {

// Writes what happens to each block of each key, as a JSON array of trace events with one on each
// line. All lanes of a node share one, and call it on their own threads. A failure of the storage
// ends the timeline, not the job. Thread-safe.
class Timeline {
 public:
  enum class Phase { kCopy, kQueue, kNetwork, kWaiting, kUpdate };
  // Microseconds since 1970, so that several nodes' files line up.
  using Time = std::int64_t;

  // Null unless `config` asks for one.
  static absl::StatusOr<std::unique_ptr<Timeline>> Open(const Config& config, NodeId self,
                                                        std::uint64_t incarnation);
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  Time Now() const { return start_ + Microseconds(Clock::now().time_since_epoch()); }

  // A block's spans follow each other: one that begins too early is cut. `last_worker` is the rank
  // whose push closed the round.
  void Add(const KeySpec& key, std::uint32_t block, Phase phase, Time begin, Time end,
           int last_worker = -1);
  void Flush();

 private:
  struct Track {
    std::size_t number;
    Time end = 0;
  };

  Timeline(std::string path, std::uint32_t process);
  Track& TrackOf(const KeySpec& key, std::uint32_t block);
  void Name(const char* kind, std::size_t track, const std::string& name);
  void Write(std::string_view event);
  void Stop(const std::string& why);

  const std::string path_;
  const std::uint32_t process_;
  const Time start_;
  std::mutex mutex_;
  std::ofstream file_;
  std::uint64_t bytes_ = 0;
  absl::flat_hash_map<std::pair<KeyId, std::uint32_t>, Track> tracks_;
};

}  // namespace kvstore
