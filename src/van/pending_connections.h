#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "base/resources.h"

namespace kvstore {

// Bounds the number of accepted connections that have not yet authenticated. The oldest is closed
// to make room for the newest, so idle peers cannot keep out a node, which needs only a moment.
// TcpListener, the tcp van and GuardedVan each own one, and use it on one thread.
class PendingConnections {
 public:
  // A silent peer costs only a descriptor, and every node of a job may rightly be one.
  static PendingConnections ForSilentPeers() { return PendingConnections(DescriptorLimit() / 2); }
  static PendingConnections ForGreetingPeers() {
    return PendingConnections(std::min<std::size_t>(DescriptorLimit() / 8, 4096));
  }

  // Returns the connection that must now be closed, if any.
  [[nodiscard]] std::optional<std::uint64_t> Enter(std::uint64_t connection) {
    places_[connection] = queue_.insert(queue_.end(), connection);
    if (queue_.size() <= capacity_) return {};
    const std::uint64_t oldest = queue_.front();
    Leave(oldest);
    return oldest;
  }

  // Ignores a connection that is not pending.
  void Leave(std::uint64_t connection) {
    if (const auto place = places_.extract(connection)) queue_.erase(place.mapped());
  }

  static constexpr const char* kFull =
      "too many peers have connected without joining the job. Look for a port scanner; for a very "
      "large job, raise the limit on open files (ulimit -n).";

 private:
  explicit PendingConnections(std::size_t capacity)
      : capacity_(std::max<std::size_t>(capacity, 1)) {}

  std::size_t capacity_;
  std::list<std::uint64_t> queue_;
  absl::flat_hash_map<std::uint64_t, std::list<std::uint64_t>::iterator> places_;
};

}  // namespace kvstore
