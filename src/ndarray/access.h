#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/completion.h"
#include "device/stream.h"
#include "kvstore/buffer.h"
#include "kvstore/ndarray.h"

// The library's access to an NDArray's internals: its bytes, and the transfers and streams that use
// them. The array operations, the updaters and the worker call it, on any thread.
namespace kvstore {

enum class Access { kRead, kWrite };

class StreamOrder;

// The GPUs' unfinished work on some arrays, as one event for each stream.
struct QueuedWork {
  void Add(const Event& event);

  std::vector<Event> events;
  // The home streams that have already been checked for unfinished work.
  std::vector<Stream> homes;
};

class ArrayAccess {
 public:
  // Like NDArray::Empty, with `home` as the array's home stream.
  static NDArray Allocate(Shape shape, DType dtype, const Stream& home);
  // Returns the size of an array of that shape and type. Throws Error for a bad shape.
  static std::size_t BytesFor(const Shape& shape, DType dtype);
  // Like NDArray::Wrap, for memory that is known to be good, and that is freed in `home`'s order
  // unless it is `borrowed`.
  static NDArray Adopt(std::byte* data, Shape shape, DType dtype, const Stream& home,
                       std::shared_ptr<void> owner = nullptr, bool borrowed = false);

  // Returns the elements without waiting for transfers. The buffer keeps them alive.
  static Buffer Bytes(const NDArray& array);
  static Address AddressOf(const NDArray& array) { return {array.device_, array.data_}; }
  // Prefetches the metadata that a transfer reads, not the elements.
  static void Prefetch(const NDArray& array);
  // `array` must be on a GPU.
  static StreamOrder& Streams(const NDArray& array);

  // Waits for the transfers that conflict with `access`, and returns the elements. A GPU may still
  // be at work on them: see Work. Throws the Error of a failed transfer.
  static std::byte* Acquire(const NDArray& array, Access access);

  // Whether Acquire would return without waiting.
  static bool IsFree(const NDArray& array, Access access);

  // Returns, once, the failure of a pull that left the elements half written. Does not wait.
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
  // Adds to `work` the GPU's queued work on `array` that conflicts with `access`.
  static void ListQueuedWork(const NDArray& array, Access access, QueuedWork& work);
};

// Formats a type and shape for a message, such as "float32[128, 64]".
std::string Describe(DType dtype, const Shape& shape);

}  // namespace kvstore
