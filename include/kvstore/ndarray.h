#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvstore/device.h"
#include "kvstore/dtype.h"
#include "kvstore/export.h"

namespace kvstore {

// {} is a scalar. An extent may be 0.
using Shape = std::vector<std::int64_t>;

class Storage;

// A handle to a dense, row-major array. Copies of the handle and views share its elements.
//
// An array remembers the transfers that use it. Reading it waits for pulls into it, and writing it
// waits for pushes from it too; views that do not overlap do not wait for each other. Such a wait
// throws the Error of a transfer that failed, once.
//
// Work on a GPU array is queued, and takes effect in the order of the calls.
//
// Bad arguments throw kInvalidArgument, and too little memory kResourceExhausted.
class KVSTORE_API NDArray {
 public:
  // An empty array, of shape {0}.
  NDArray() = default;

  // The elements are not initialised.
  static NDArray Empty(Shape shape, DType dtype = DType::kFloat32, Device device = cpu());
  static NDArray Zeros(Shape shape, DType dtype = DType::kFloat32, Device device = cpu());
  static NDArray Full(Shape shape, double value, DType dtype = DType::kFloat32,
                      Device device = cpu());
  // A one-dimensional copy of `values`.
  template <typename T>
  static NDArray FromVector(const std::vector<T>& values) {
    return FromElements(values.data(), values.size(), DTypeOf<T>());
  }
  // Uses the caller's memory, which must be aligned for `dtype` and stay valid while the array or
  // a transfer of it lives; `owner` is kept that long, and may be dropped on one of the library's
  // threads, where its deleter must not block. Access that bypasses this array and its views is not
  // guarded: call Wait first.
  static NDArray Wrap(void* data, Shape shape, DType dtype, std::shared_ptr<void> owner = nullptr);
  // Wraps memory on `device`, which the caller works on in `stream`. The library's work on the
  // array runs after what that stream holds at the time of the call, and the stream's later work
  // runs after an operation. After a transfer, first call ReadOnStream, WriteOnStream or Wait.
  // `owner` is also kept until the library's queued work on the array has ended.
  static NDArray Wrap(void* data, Shape shape, DType dtype, Device device, GpuStream stream,
                      std::shared_ptr<void> owner = nullptr);

  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  std::int64_t size() const { return size_; }
  std::size_t nbytes() const { return static_cast<std::size_t>(size_) * SizeOf(dtype_); }

  // A view of [begin, end) along the first axis.
  NDArray Slice(std::int64_t begin, std::int64_t end) const;
  // A view with another shape of the same size. One extent may be -1, for what is left.
  NDArray Reshape(Shape shape) const;

  // A CPU array's elements, which must be of type T. A span is good until the array's next
  // transfer.
  template <typename T>
  std::span<const T> Read() const {
    return {static_cast<const T*>(ReadAs(DTypeOf<T>())), static_cast<std::size_t>(size_)};
  }
  template <typename T>
  std::span<T> Write() {
    return {static_cast<T*>(WriteAs(DTypeOf<T>())), static_cast<std::size_t>(size_)};
  }

  // A GPU array's elements, for the caller's own kernels. They may be used by what is queued in
  // stream() from now until the array's next transfer.
  template <typename T>
  const T* ReadOnStream() const {
    return static_cast<const T*>(ReadOnStreamAs(DTypeOf<T>()));
  }
  template <typename T>
  T* WriteOnStream() {
    return static_cast<T*>(WriteOnStreamAs(DTypeOf<T>()));
  }
  // The stream that Wrap was given, or else the library's own for this GPU.
  GpuStream stream() const;

  // Copies the elements of an array on any device.
  template <typename T>
  std::vector<T> ToVector() const {
    const NDArray on_cpu = To(cpu());
    const std::span<const T> elements = on_cpu.Read<T>();
    return {elements.begin(), elements.end()};
  }
  // Returns the only element of an array of any type.
  double Item() const;

  NDArray Copy() const;
  // This array if it is on `device`, or else a copy there.
  NDArray To(Device device) const;
  // A converted copy. Floats round to nearest even; to integers they truncate and saturate.
  NDArray AsType(DType dtype) const;
  // Overwrites the elements with those of an array of the same shape and type, on any device. A
  // copy between a GPU and the CPU blocks until it has ended.
  void CopyFrom(const NDArray& source);
  void Fill(double value);

  // Waits for every transfer that uses these elements, and for all that stream() holds.
  void Wait() const;

 private:
  friend class ArrayAccess;

  static NDArray FromElements(const void* elements, std::size_t count, DType dtype);
  const void* ReadAs(DType dtype) const;
  void* WriteAs(DType dtype);
  const void* ReadOnStreamAs(DType dtype) const;
  void* WriteOnStreamAs(DType dtype);

  std::shared_ptr<Storage> storage_;
  std::byte* data_ = nullptr;
  Shape shape_ = {0};
  std::int64_t size_ = 0;
  DType dtype_ = DType::kFloat32;
  Device device_;
};

}  // namespace kvstore
