#include "kvstore/ndarray.h"

#include <algorithm>
#include <utility>

#include "device/copy.h"
#include "device/driver.h"
#include "ndarray/access.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/element.h"
#include "ndarray/kernels.h"
#include "ndarray/storage.h"
#include "ndarray/work.h"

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

std::byte* AcquireOnCpu(const NDArray& array, DType dtype, Access access) {
  RequireElementType(array, dtype);
  if (array.device().is_gpu()) {
    Refuse(Describe(array), " is on ", NameOf(array.device()),
           ", where the CPU cannot reach it. Use To(cpu()), or ReadOnStream and WriteOnStream.");
  }
  return ArrayAccess::Acquire(array, access);
}

StreamOrder& StreamsOf(const NDArray& array) {
  if (!array.device().is_gpu()) {
    Refuse(Describe(array), " is on the CPU, which has no streams. Use Read or Write.");
  }
  return ArrayAccess::Streams(array);
}

std::byte* AcquireOnStream(const NDArray& array, DType dtype, Access access) {
  RequireElementType(array, dtype);
  StreamOrder& order = StreamsOf(array);
  std::byte* elements = ArrayAccess::Acquire(array, access);
  order.WaitForOtherStreams(order.home(), access);
  return elements;
}

}  // namespace

NDArray ArrayAccess::Allocate(Shape shape, DType dtype, const Stream& home) {
  Buffer memory = home.Allocate(BytesFor(shape, dtype));
  return Adopt(memory.data, std::move(shape), dtype, home, std::move(memory.owner));
}

std::size_t ArrayAccess::BytesFor(const Shape& shape, DType dtype) {
  return CountElements(shape, dtype) * SizeOf(dtype);
}

NDArray ArrayAccess::Adopt(std::byte* data, Shape shape, DType dtype, const Stream& home,
                           std::shared_ptr<void> owner, bool borrowed) {
  NDArray array;
  array.size_ = CountElements(shape, dtype);
  array.storage_ = std::make_shared<Storage>(std::move(owner), home, borrowed);
  array.data_ = data;
  array.shape_ = std::move(shape);
  array.dtype_ = dtype;
  array.device_ = home.device;
  return array;
}

NDArray NDArray::Empty(Shape shape, DType dtype, Device device) {
  return ArrayAccess::Allocate(std::move(shape), dtype,
                               Stream::Of(device, Stream::Purpose::kCompute));
}

NDArray NDArray::Zeros(Shape shape, DType dtype, Device device) {
  return Full(std::move(shape), 0, dtype, device);
}

NDArray NDArray::Full(Shape shape, double value, DType dtype, Device device) {
  NDArray array = Empty(std::move(shape), dtype, device);
  array.Fill(value);
  return array;
}

NDArray NDArray::FromElements(const void* elements, std::size_t count, DType dtype) {
  NDArray array = Empty({static_cast<std::int64_t>(count)}, dtype);
  std::copy_n(static_cast<const std::byte*>(elements), array.nbytes(), array.data_);
  return array;
}

NDArray NDArray::Wrap(void* data, Shape shape, DType dtype, std::shared_ptr<void> owner) {
  return Wrap(data, std::move(shape), dtype, cpu(), nullptr, std::move(owner));
}

NDArray NDArray::Wrap(void* data, Shape shape, DType dtype, Device device, GpuStream stream,
                      std::shared_ptr<void> owner) {
  const std::int64_t size = CountElements(shape, dtype);
  if (data == nullptr && size > 0) {
    Refuse("cannot wrap a null pointer as ", Describe(dtype, shape),
           ". Pass the elements' address, or use NDArray::Empty.");
  }
  if (reinterpret_cast<std::uintptr_t>(data) % SizeOf(dtype) != 0) {
    Refuse("cannot wrap misaligned memory as ", Describe(dtype, shape),
           ". Pass an address that is a multiple of ", SizeOf(dtype), ".");
  }
  if (device.is_gpu() && size > 0 && !TheDriver().Holds(device, data)) {
    Refuse("cannot wrap ", Describe(dtype, shape), ": the address is not in the memory of ",
           NameOf(device), ". Name the device that it was allocated on.");
  }
  const Stream home = CallersStream("Wrap", device, stream);
  return ArrayAccess::Adopt(static_cast<std::byte*>(data), std::move(shape), dtype, home,
                            std::move(owner), /*borrowed=*/true);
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

const void* NDArray::ReadAs(DType dtype) const { return AcquireOnCpu(*this, dtype, Access::kRead); }

void* NDArray::WriteAs(DType dtype) { return AcquireOnCpu(*this, dtype, Access::kWrite); }

const void* NDArray::ReadOnStreamAs(DType dtype) const {
  return AcquireOnStream(*this, dtype, Access::kRead);
}

void* NDArray::WriteOnStreamAs(DType dtype) {
  return AcquireOnStream(*this, dtype, Access::kWrite);
}

GpuStream NDArray::stream() const { return StreamsOf(*this).home().handle; }

double NDArray::Item() const {
  if (size_ != 1) {
    Refuse("Item needs exactly one element, but got ", Describe(*this), ". Use Read or Slice.");
  }
  return VisitDType(dtype_, [this]<typename T>(std::type_identity<T>) {
    return static_cast<double>(Widen(To(cpu()).Read<T>().front()));
  });
}

NDArray NDArray::Copy() const { return AsType(dtype_); }

NDArray NDArray::To(Device device) const {
  if (device == device_) return *this;
  NDArray copy = Empty(shape_, dtype_, device);
  copy.CopyFrom(*this);
  return copy;
}

NDArray NDArray::AsType(DType dtype) const {
  Work work(device_);
  const std::byte* source = work.Read<std::byte>(*this);
  NDArray result = Empty(shape_, dtype, device_);
  Convert(dtype_, source, dtype, result.data_, size_, work.stream());
  return result;
}

void NDArray::CopyFrom(const NDArray& source) {
  RequireSameType("CopyFrom", *this, source);
  if (shape_ != source.shape_) {
    Refuse("cannot copy ", Describe(source), " into ", Describe(*this),
           ". Slice or reshape one to match the other.");
  }
  // A GPU copies in no particular order, so an overlapping source needs a temporary.
  if (device_.is_gpu() && Overlap(*this, source)) return CopyFrom(source.Copy());
  Work work(device_.is_gpu() ? device_ : source.device_);
  const Address from = work.Use(source, Access::kRead);
  CopyBytes(work.stream(), work.Use(*this, Access::kWrite), from, nbytes());
}

void NDArray::Fill(double value) {
  VisitDType(dtype_, [&]<typename T>(std::type_identity<T>) {
    T element{};
    Convert(DType::kFloat64, reinterpret_cast<const std::byte*>(&value), dtype_,
            reinterpret_cast<std::byte*>(&element), 1);
    Work work(device_);
    work.ForEach(size_, kernels::Assign<T>{work.Write<T>(*this), Widen(element)});
  });
}

void NDArray::Wait() const {
  ArrayAccess::Acquire(*this, Access::kWrite);
  QueuedWork queued;
  ArrayAccess::ListQueuedWork(*this, Access::kWrite, queued);
  for (const Event& event : queued.events) event.Wait();
}

}  // namespace kvstore
