#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "device/stream.h"
#include "ndarray/access.h"

namespace kvstore {

// Orders the streams that use one allocation on a GPU. Work, Storage and the DLPack export call it,
// on any thread.
//
// Work in the array's home stream is not recorded: other streams wait for all that it holds. Their
// work is recorded as events, and the home stream waits for those only when it next needs the
// memory. So a store's update does not hold up the kernels behind the one that made its gradient.
class StreamOrder {
 public:
  // `borrowed` memory is not freed in the home stream's order, so that stream's work counts too.
  StreamOrder(const Stream& home, bool borrowed) : home_(home), borrowed_(borrowed) {}

  const Stream& home() const { return home_; }
  bool MustRecordUse(const Stream& user) const { return borrowed_ || user != home_; }

  // Makes `user` wait for the conflicting work of all other streams except the home stream.
  void WaitForOtherStreams(const Stream& user, Access access);
  // Adds the events of all unfinished work that conflicts with `access`.
  void ListUnfinished(Access access, QueuedWork& work);
  // Records a use that ends at `end`. `followed` says that the home stream already waits for it.
  void RecordUse(const Event& end, Access access, bool followed);

  // Keeps `owner` until the uses that a free in the home stream would not wait for have ended.
  void KeepWhileUsed(const std::shared_ptr<void>& owner);

 private:
  // The latest read, or the latest write, in one stream.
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
