#include "kvstore/ndarray.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/memory.h"
#include "ndarray/access.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"
#include "ndarray/storage.h"

namespace kvstore {
namespace {

// Leaves extents of 0 out of the overflow check, so that any product of a valid shape's extents
// fits in 64 bits, in bytes too.
std::int64_t CountElements(const Shape& shape, DType dtype) {
  const auto element_size = static_cast<std::int64_t>(SizeOf(dtype));
  std::int64_t bytes = element_size;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0) {
      Refuse(Describe(dtype, shape), " has a negative extent. Give extents of 0 or more.");
    }
    if (extent == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(bytes, extent, &bytes)) {
      Refuse(Describe(dtype, shape), " is too large: its size overflows 64 bits. Check the shape.");
    }
  }
  return empty ? 0 : bytes / element_size;
}

void RequireElementType(const NDArray& array, DType dtype) {
  if (array.dtype() != dtype) {
    Refuse("cannot access ", Describe(array), " as ", std::string(NameOf(dtype)),
           ". Name the array's own element type, or convert it with AsType.");
  }
}

template <typename T>
struct Assign {
  T* out;
  ComputeType<T> value;

  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Narrow<T>(value); }
};

}  // namespace

NDArray NDArray::Empty(Shape shape, DType dtype) {
  Buffer memory = AllocateBuffer(CountElements(shape, dtype) * SizeOf(dtype));
  return Wrap(memory.data, std::move(shape), dtype, std::move(memory.owner));
}

NDArray NDArray::Zeros(Shape shape, DType dtype) { return Full(std::move(shape), 0, dtype); }

NDArray NDArray::Full(Shape shape, double value, DType dtype) {
  NDArray array = Empty(std::move(shape), dtype);
  array.Fill(value);
  return array;
}

NDArray NDArray::FromElements(const void* elements, std::size_t count, DType dtype) {
  NDArray array = Empty({static_cast<std::int64_t>(count)}, dtype);
  std::copy_n(static_cast<const std::byte*>(elements), array.nbytes(), array.data_);
  return array;
}

NDArray NDArray::Wrap(void* data, Shape shape, DType dtype, std::shared_ptr<void> owner) {
  const std::int64_t size = CountElements(shape, dtype);
  if (data == nullptr && size > 0) {
    Refuse("cannot wrap a null pointer as ", Describe(dtype, shape),
           ". Pass the elements' address, or use NDArray::Empty.");
  }
  if (reinterpret_cast<std::uintptr_t>(data) % SizeOf(dtype) != 0) {
    Refuse("cannot wrap misaligned memory as ", Describe(dtype, shape),
           ". Pass an address that is a multiple of ", SizeOf(dtype), ".");
  }
  NDArray array;
  array.storage_ = std::make_shared<Storage>(std::move(owner));
  array.data_ = static_cast<std::byte*>(data);
  array.shape_ = std::move(shape);
  array.size_ = size;
  array.dtype_ = dtype;
  return array;
}

NDArray NDArray::Slice(std::int64_t begin, std::int64_t end) const {
  RequireAnAxis("Slice", *this);
  const std::int64_t rows = shape_.front();
  if (begin < 0 || begin > end || end > rows) {
    Refuse("cannot slice [", begin, ", ", end, ") from ", Describe(*this),
           ". Keep 0 <= begin <= end <= ", rows, ".");
  }
  const std::int64_t row_size = rows == 0 ? 0 : size_ / rows;
  NDArray view = *this;
  view.data_ += begin * row_size * SizeOf(dtype_);
  view.shape_.front() = end - begin;
  view.size_ = (end - begin) * row_size;
  return view;
}

NDArray NDArray::Reshape(Shape shape) const {
  NDArray view = *this;
  view.shape_ = std::move(shape);
  const auto refuse = [&](const auto&... remedy) {
    Refuse("cannot reshape ", Describe(*this), " to ", Describe(view), ". ", remedy...);
  };
  if (std::ranges::count(view.shape_, -1) > 1) refuse("Give -1 for one extent at most.");

  Shape known = view.shape_;
  std::erase(known, -1);
  const std::int64_t known_size = CountElements(known, dtype_);
  if (const auto open = std::ranges::find(view.shape_, -1); open != view.shape_.end()) {
    if (known_size == 0) refuse("Next to an extent of 0, -1 could be anything: spell it out.");
    if (size_ % known_size != 0) refuse("Give extents whose product divides ", size_, ".");
    *open = size_ / known_size;
  } else if (known_size != size_) {
    refuse("Give extents whose product is ", size_, ".");
  }
  return view;
}

const void* NDArray::ReadAs(DType dtype) const {
  RequireElementType(*this, dtype);
  return ArrayAccess::Acquire(*this, Access::kRead);
}

void* NDArray::WriteAs(DType dtype) {
  RequireElementType(*this, dtype);
  return ArrayAccess::Acquire(*this, Access::kWrite);
}

double NDArray::Item() const {
  if (size_ != 1) {
    Refuse("Item needs exactly one element, but got ", Describe(*this), ". Use Read or Slice.");
  }
  return VisitDType(dtype_, [this]<typename T>(std::type_identity<T>) {
    return static_cast<double>(Widen(Read<T>().front()));
  });
}

NDArray NDArray::Copy() const { return AsType(dtype_); }

NDArray NDArray::AsType(DType dtype) const {
  const std::byte* source = ArrayAccess::Acquire(*this, Access::kRead);
  NDArray result = Empty(shape_, dtype);
  Convert(dtype_, source, dtype, result.data_, size_);
  return result;
}

void NDArray::CopyFrom(const NDArray& source) {
  RequireSameType("CopyFrom", *this, source);
  if (shape_ != source.shape_) {
    Refuse("cannot copy ", Describe(source), " into ", Describe(*this),
           ". Slice or reshape one to match the other.");
  }
  const std::byte* from = ArrayAccess::Acquire(source, Access::kRead);
  std::byte* to = ArrayAccess::Acquire(*this, Access::kWrite);
  if (size_ > 0) std::memmove(to, from, nbytes());
}

void NDArray::Fill(double value) {
  VisitDType(dtype_, [&]<typename T>(std::type_identity<T>) {
    T element{};
    Convert(DType::kFloat64, reinterpret_cast<const std::byte*>(&value), dtype_,
            reinterpret_cast<std::byte*>(&element), 1);
    ForEach(size_, Assign<T>{Write<T>().data(), Widen(element)});
  });
}

void NDArray::Wait() const { ArrayAccess::Acquire(*this, Access::kWrite); }

}  // namespace kvstore
