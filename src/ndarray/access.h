#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/completion.h"
#include "device/stream.h"
#include "kvstore/buffer.h"
#include "kvstore/ndarray.h"

namespace kvstore {

enum class Access { kRead, kWrite };

class StreamOrder;

// The GPUs' unfinished work on some arrays, as one event for each stream.
struct QueuedWork {
  void Add(const Event& event);

  std::vector<Event> events;
  // The arrays' own streams that have been looked at.
  std::vector<Stream> homes;
};

// The library's own way into an NDArray. Thread-safe.
class ArrayAccess {
 public:
  // Like NDArray::Empty, for work in `home`.
  static NDArray Allocate(Shape shape, DType dtype, const Stream& home);
  // What such an array takes. Throws Error for a bad shape.
  static std::size_t BytesFor(const Shape& shape, DType dtype);
  // Like NDArray::Wrap, for memory that is known to be good, and that is freed in `home`'s order
  // unless it is `borrowed`.
  static NDArray Adopt(std::byte* data, Shape shape, DType dtype, const Stream& home,
                       std::shared_ptr<void> owner = nullptr, bool borrowed = false);

  // The elements, with no wait. The buffer keeps them alive.
  static Buffer Bytes(const NDArray& array);
  static Address AddressOf(const NDArray& array) { return {array.device_, array.data_}; }
  // Of what a transfer needs to know about it, not of the elements.
  static void Prefetch(const NDArray& array);
  // Of a GPU array.
  static StreamOrder& Streams(const NDArray& array);

  // The elements, once the transfers that conflict with `access` have ended. A GPU
  // may still be at work on them: see Work. Throws like NDArray.
  static std::byte* Acquire(const NDArray& array, Access access);

  // Whether Acquire would return without waiting.
  static bool IsFree(const NDArray& array, Access access);

  // The failure of a pull that has left the elements torn, once. Does not wait.
  static absl::Status TakeFailedWrite(const NDArray& array);

  // Records that a transfer uses `array` until `done`. Adds to `after` the unfinished transfers
  // that it must follow: those that overlap it, unless both only read.
  //
  // Transfers in one `queue` (a key of a store) are ordered element by element by their owner. So
  // an earlier one in the same queue and on exactly the same bytes is not added. A null queue
  // orders nothing.
  static void BeginTransfer(const NDArray& array, Access access, const void* queue,
                            const std::shared_ptr<Completion>& done,
                            std::vector<std::shared_ptr<Completion>>& after);
  // Adds the GPU's queued work that such a transfer must follow too.
  static void ListQueuedWork(const NDArray& array, Access access, QueuedWork& work);
};

// "float32[128, 64]", for messages.
std::string Describe(DType dtype, const Shape& shape);

}  // namespace kvstore
