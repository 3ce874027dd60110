#include "ndarray/access.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "ndarray/checks.h"
#include "ndarray/storage.h"

namespace kvstore {
namespace {

Storage& StorageOf(const std::shared_ptr<Storage>& storage) {
  if (!storage) Refuse("this NDArray was moved from. Assign to it before using it again.");
  return *storage;
}

}  // namespace

void QueuedWork::Add(const Event& event) {
  const auto alike = std::ranges::find(events, event.stream(), &Event::stream);
  if (alike == events.end()) return events.push_back(event);
  if (alike->Precedes(event)) *alike = event;
}

Buffer ArrayAccess::Bytes(const NDArray& array) {
  if (array.size_ > 0) StorageOf(array.storage_);
  return {array.data_, array.nbytes(), array.storage_};
}

void ArrayAccess::Prefetch(const NDArray& array) {
  __builtin_prefetch(array.shape_.data());
  if (array.storage_) array.storage_->Prefetch();
}

StreamOrder& ArrayAccess::Streams(const NDArray& array) {
  return StorageOf(array.storage_).streams();
}

std::byte* ArrayAccess::Acquire(const NDArray& array, Access access) {
  if (array.size_ > 0) {
    const ByteRange bytes = ByteRange::Of(array.data_, array.nbytes());
    ThrowIfError(StorageOf(array.storage_).Wait(bytes, access));
  }
  return array.data_;
}

bool ArrayAccess::IsFree(const NDArray& array, Access access) {
  return array.size_ == 0 ||
         StorageOf(array.storage_).IsFree(ByteRange::Of(array.data_, array.nbytes()), access);
}

absl::Status ArrayAccess::TakeFailedWrite(const NDArray& array) {
  if (array.size_ == 0) return absl::OkStatus();
  return StorageOf(array.storage_).TakeFailedWrite(ByteRange::Of(array.data_, array.nbytes()));
}

void ArrayAccess::BeginTransfer(const NDArray& array, Access access, const void* queue,
                                const std::shared_ptr<Completion>& done,
                                std::vector<std::shared_ptr<Completion>>& after) {
  if (array.size_ == 0) return;
  const ByteRange bytes = ByteRange::Of(array.data_, array.nbytes());
  StorageOf(array.storage_).BeginTransfer(bytes, access, queue, done, after);
}

void ArrayAccess::ListQueuedWork(const NDArray& array, Access access, QueuedWork& work) {
  if (array.device_.is_gpu() && array.size_ > 0) Streams(array).ListUnfinished(access, work);
}

std::string Describe(DType dtype, const Shape& shape) {
  return absl::StrCat(std::string(NameOf(dtype)), "[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace kvstore
