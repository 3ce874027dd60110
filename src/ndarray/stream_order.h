#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "device/stream.h"
#include "ndarray/access.h"

namespace kvstore {

// Orders the streams that use one piece of a GPU's memory. Its home stream needs no record: others
// follow all that it holds. Their work is remembered by its events, and the home stream follows it
// only when it next needs the memory. So a store's update does not hold up the kernels behind the
// one that made its gradient. Thread-safe.
class StreamOrder {
 public:
  // `borrowed` memory is not freed in the home stream's order, so that stream's work counts too.
  StreamOrder(const Stream& home, bool borrowed) : home_(home), borrowed_(borrowed) {}

  const Stream& home() const { return home_; }
  bool WantsNote(const Stream& user) const { return borrowed_ || user != home_; }

  // Makes `user` follow other streams' work that conflicts with `access`, but for the home
  // stream's.
  void FollowVisitors(const Stream& user, Access access);
  // Adds the events of all unfinished work that conflicts with `access`.
  void ListUnfinished(Access access, QueuedWork& work);
  // `followed` says that the home stream has been made to wait for `end`.
  void Note(const Event& end, Access access, bool followed);

  // Keeps `owner` until it is safe to drop: the work that freeing would not follow has ended.
  void KeepWhileUsed(const std::shared_ptr<void>& owner);

 private:
  // The last use of its kind on its stream.
  struct Use {
    Event end;
    Access access;
    bool home_follows;

    bool Precedes(Access next) const {
      return !home_follows && (access == Access::kWrite || next == Access::kWrite);
    }
  };

  const Stream home_;
  const bool borrowed_;
  std::mutex mutex_;
  std::vector<Use> uses_;
};

}  // namespace kvstore
