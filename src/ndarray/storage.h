#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/completion.h"
#include "ndarray/access.h"
#include "ndarray/transfer_index.h"

namespace kvstore {

// What an array and its views share: the memory's owner, and the transfers that use the memory.
// Thread-safe.
class Storage {
 public:
  explicit Storage(std::shared_ptr<void> owner) : owner_(std::move(owner)) {}

  // For these two, see ArrayAccess.
  absl::Status TakeFailedWrite(ByteRange bytes);
  void BeginTransfer(ByteRange bytes, Access access, const void* lane,
                     const std::shared_ptr<Completion>& done,
                     std::vector<std::shared_ptr<Completion>>& after);

  // Waits for the transfers that conflict with `access` to `bytes`. If any failed, returns one
  // failure and forgets them all. On a thread that may not block, fails and forgets nothing.
  absl::Status Wait(ByteRange bytes, Access access);

 private:
  std::shared_ptr<void> owner_;
  std::mutex mutex_;
  // Apart, so that a read never looks at other reads.
  TransferIndex reads_;
  TransferIndex writes_;
};

}  // namespace kvstore
