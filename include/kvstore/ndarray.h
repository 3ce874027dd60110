#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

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
// Bad arguments throw kInvalidArgument, and too little memory kResourceExhausted.
class KVSTORE_API NDArray {
 public:
  // No array: shape {0}.
  NDArray() = default;

  // The elements are not initialised.
  static NDArray Empty(Shape shape, DType dtype = DType::kFloat32);
  static NDArray Zeros(Shape shape, DType dtype = DType::kFloat32);
  static NDArray Full(Shape shape, double value, DType dtype = DType::kFloat32);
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

  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  std::int64_t size() const { return size_; }
  std::size_t nbytes() const { return static_cast<std::size_t>(size_) * SizeOf(dtype_); }

  // A view of [begin, end) along the first axis.
  NDArray Slice(std::int64_t begin, std::int64_t end) const;
  // A view with another shape of the same size. One extent may be -1, for what is left.
  NDArray Reshape(Shape shape) const;

  // The elements, which must be of type T. A span is good until the array's next transfer.
  template <typename T>
  std::span<const T> Read() const {
    return {static_cast<const T*>(ReadAs(DTypeOf<T>())), static_cast<std::size_t>(size_)};
  }
  template <typename T>
  std::span<T> Write() {
    return {static_cast<T*>(WriteAs(DTypeOf<T>())), static_cast<std::size_t>(size_)};
  }
  template <typename T>
  std::vector<T> ToVector() const {
    const std::span<const T> elements = Read<T>();
    return {elements.begin(), elements.end()};
  }
  // The only element, of any type.
  double Item() const;

  NDArray Copy() const;
  // A converted copy. Floats round to nearest even; to integers they truncate and saturate.
  NDArray AsType(DType dtype) const;
  // Overwrites the elements with those of an array of the same shape and type.
  void CopyFrom(const NDArray& source);
  void Fill(double value);

  // Waits for every transfer that uses these elements.
  void Wait() const;

 private:
  friend class ArrayAccess;

  static NDArray FromElements(const void* elements, std::size_t count, DType dtype);
  const void* ReadAs(DType dtype) const;
  void* WriteAs(DType dtype);

  std::shared_ptr<Storage> storage_;
  std::byte* data_ = nullptr;
  Shape shape_ = {0};
  std::int64_t size_ = 0;
  DType dtype_ = DType::kFloat32;
};

}  // namespace kvstore
