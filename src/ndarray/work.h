#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "device/stream.h"
#include "kvstore/ndarray.h"
#include "ndarray/access.h"
#include "ndarray/for_each.h"

namespace kvstore {

// One piece of work on arrays, on the calling thread or in a GPU's stream. It hands out their
// elements in order with everything else that uses them. Failures throw Error.
class Work {
 public:
  // An operation. The arrays' own streams follow it at once, as those who wrapped them expect.
  explicit Work(Device device) : stream_(Stream::Of(device, Stream::Purpose::kCompute)) {}
  // A transfer. The arrays' own streams follow it when they next need the elements.
  explicit Work(const Stream& stream) : stream_(stream), followed_at_once_(false) {}
  ~Work();
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  const Stream& stream() const { return stream_; }

  // For what is queued in stream() while this lives. A GPU array may be on another GPU.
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
  struct Visit {
    std::shared_ptr<void> keeper;
    StreamOrder* order;
    Access access;
  };

  const Stream stream_;
  const bool followed_at_once_ = true;
  absl::InlinedVector<Visit, 2> visits_;
  // The arrays' own streams that this one has been made to follow.
  absl::InlinedVector<Stream, 1> followed_;
};

}  // namespace kvstore
