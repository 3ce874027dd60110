#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "device/stream.h"
#include "kvstore/ndarray.h"
#include "ndarray/access.h"
#include "ndarray/for_each.h"

namespace kvstore {

// The scope of one operation on arrays, on the calling thread or in a GPU's stream. It hands out
// their elements, ordered after the transfers and streams that use them. The array operations and
// the local store create one on the stack, for one thread. Failures throw Error.
class Work {
 public:
  // For an array operation. The arrays' home streams wait for it at once, as those who wrapped the
  // arrays expect.
  explicit Work(Device device) : stream_(Stream::Of(device, Stream::Purpose::kCompute)) {}
  // For a transfer. The arrays' home streams wait for it only when they next need the elements.
  explicit Work(const Stream& stream) : stream_(stream), followed_at_once_(false) {}
  ~Work();
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  const Stream& stream() const { return stream_; }

  // Returns the elements, for work queued in stream() while this lives. They may be on another GPU.
  Address Use(const NDArray& array, Access access);
  template <typename T>
  const T* Read(const NDArray& array) {
    return reinterpret_cast<const T*>(Use(array, Access::kRead).data);
  }
  template <typename T>
  T* Write(const NDArray& array) {
    return reinterpret_cast<T*>(Use(array, Access::kWrite).data);
  }

  template <typename F>
  void ForEach(std::int64_t n, const F& f) {
    kvstore::ForEach(stream_, n, f);
  }

  // On a GPU, marks the end of the work before the destructor does.
  Event End();

 private:
  struct Usage {
    std::shared_ptr<void> keeper;
    StreamOrder* order;
    Access access;
  };

  const Stream stream_;
  const bool followed_at_once_ = true;
  absl::InlinedVector<Usage, 2> usages_;
  // The home streams that `stream_` has already been made to wait for.
  absl::InlinedVector<Stream, 1> followed_;
};

}  // namespace kvstore
