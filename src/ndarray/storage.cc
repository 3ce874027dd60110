#include "ndarray/storage.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"

namespace kvstore {

using Transfer = TransferIndex::Transfer;
using Action = TransferIndex::Action;

Storage::Storage(std::shared_ptr<void> owner, const Stream& home, bool borrowed)
    : owner_(std::move(owner)) {
  if (home.on_gpu()) streams_.emplace(home, borrowed);
}

Storage::~Storage() {
  // A GPU that has failed uses no memory any more, and its next call reports it.
  if (streams_ && owner_) Catching([&] { streams_->KeepWhileUsed(owner_); }).IgnoreError();
}

absl::Status Storage::TakeFailedWrite(ByteRange bytes) {
  absl::Status outcome;
  const std::lock_guard lock(mutex_);
  writes_.VisitOverlapping(bytes, [&](const Transfer& write) {
    if (!write.done->done() || write.done->status().ok()) return Action::kKeep;
    outcome.Update(write.done->status());
    return Action::kDrop;
  });
  return WithContext(outcome, "a pull into this array failed, and may have left it half written");
}

void Storage::BeginTransfer(ByteRange bytes, Access access, const void* queue,
                            const std::shared_ptr<Completion>& done,
                            std::vector<std::shared_ptr<Completion>>& after) {
  const auto follow = [&](const Transfer& earlier) {
    const bool ordered = queue != nullptr && earlier.queue == queue && earlier.bytes == bytes;
    const bool repeated = !after.empty() && after.back() == earlier.done;
    if (!ordered && !repeated && !earlier.done->done()) after.push_back(earlier.done);
    return Action::kKeep;
  };
  // This is destroyed after the lock: an unfinished completion's callbacks may own anything.
  std::shared_ptr<Completion> replaced;
  const std::lock_guard lock(mutex_);
  writes_.VisitOverlapping(bytes, follow);
  if (access == Access::kWrite) reads_.VisitOverlapping(bytes, follow);
  replaced = (access == Access::kWrite ? writes_ : reads_).Add({bytes, queue, done});
}

absl::InlinedVector<std::shared_ptr<Completion>, 2> Storage::Conflicts(ByteRange bytes,
                                                                       Access access) {
  absl::InlinedVector<std::shared_ptr<Completion>, 2> conflicts;
  const auto collect = [&](const Transfer& transfer) {
    conflicts.push_back(transfer.done);
    return Action::kKeep;
  };
  const std::lock_guard lock(mutex_);
  writes_.VisitOverlapping(bytes, collect);
  if (access == Access::kWrite) reads_.VisitOverlapping(bytes, collect);
  return conflicts;
}

bool Storage::IsFree(ByteRange bytes, Access access) {
  return std::ranges::all_of(Conflicts(bytes, access), &Completion::done);
}

absl::Status Storage::Wait(ByteRange bytes, Access access) {
  absl::Status outcome;
  absl::flat_hash_set<const Completion*> failed;
  for (const auto& conflict : Conflicts(bytes, access)) {
    if (!conflict->done()) KV_RETURN_IF_ERROR(CheckMayBlock());
    if (const absl::Status status = conflict->Wait(); !status.ok()) {
      if (absl::IsCancelled(status)) return status;
      outcome.Update(status);
      failed.insert(conflict.get());
    }
  }
  if (outcome.ok()) return outcome;

  // One transfer may both read and write these bytes, and is still reported only once.
  const auto forget = [&](const Transfer& transfer) {
    return failed.contains(transfer.done.get()) ? Action::kDrop : Action::kKeep;
  };
  const std::lock_guard lock(mutex_);
  writes_.VisitOverlapping(bytes, forget);
  reads_.VisitOverlapping(bytes, forget);
  return outcome;
}

}  // namespace kvstore
