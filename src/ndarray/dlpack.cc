#include "kvstore/dlpack.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "ndarray/checks.h"
#include "ndarray/stream_order.h"

namespace kvstore {
namespace {

constexpr std::array<std::pair<DType, DLDataTypeCode>, 6> kTypeCodes = {{
    {DType::kFloat32, kDLFloat},
    {DType::kFloat64, kDLFloat},
    {DType::kFloat16, kDLFloat},
    {DType::kBFloat16, kDLBfloat},
    {DType::kInt32, kDLInt},
    {DType::kInt64, kDLInt},
}};

DLDataType ToDLType(DType dtype) {
  const auto known = std::ranges::find(kTypeCodes, dtype, &std::pair<DType, DLDataTypeCode>::first);
  return {static_cast<std::uint8_t>(known->second), static_cast<std::uint8_t>(8 * SizeOf(dtype)),
          1};
}

DType FromDLType(DLDataType type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * SizeOf(dtype) && type.lanes == 1) return dtype;
  }
  Refuse("FromDLPack got a tensor of type code ", type.code, " with ", type.bits, " bits and ",
         type.lanes, " lanes. Convert it to a float of 16, 32 or 64 bits, int32 or int64.");
}

Device FromDLDevice(DLDevice device) {
  // Later versions of DLPack know more types than the enumeration here can hold.
  const auto type = std::bit_cast<std::int32_t>(device.device_type);
  if (type == kDLCPU || type == kDLCUDAHost) return cpu();
  if (type == kDLCUDA || type == kDLCUDAManaged) return gpu(device.device_id);
  Refuse("FromDLPack got a tensor on a device of type ", type,
         ". Move it to the CPU or a CUDA GPU.");
}

Shape RowMajorStrides(const Shape& shape) {
  Shape strides(shape.size());
  std::uint64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    strides[axis] = static_cast<std::int64_t>(stride);
  }
  return strides;
}

void RequireRowMajor(const NDArray& array, const std::int64_t* strides) {
  if (strides == nullptr || array.size() == 0) return;
  const Shape dense = RowMajorStrides(array.shape());
  for (std::size_t axis = 0; axis < dense.size(); ++axis) {
    if (array.shape()[axis] == 1 || strides[axis] == dense[axis]) continue;
    Refuse("FromDLPack got ", Describe(array), " with strides [",
           absl::StrJoin(strides, strides + dense.size(), ", "), "]. Make it contiguous first.");
  }
}

struct Export {
  NDArray array;
  Stream consumer;
  Shape shape = array.shape();
  Shape strides = RowMajorStrides(shape);
  DLManagedTensor tensor = {.dl_tensor = {.device = {.device_type = kDLCPU}}};
};

void DeleteExport(DLManagedTensor* tensor) {
  const std::unique_ptr<Export> exported(static_cast<Export*>(tensor->manager_ctx));
  if (!exported->consumer.on_gpu()) return;
  // The consumer lets go while its kernels may still be queued. A GPU that has failed runs none.
  Catching([&] {
    ArrayAccess::Streams(exported->array)
        .RecordUse(exported->consumer.Record(), Access::kWrite, /*followed=*/false);
  }).IgnoreError();
}

}  // namespace

DLManagedTensor* ToDLPack(const NDArray& array, GpuStream stream) {
  const Device device = array.device();
  auto exported =
      std::make_unique<Export>(Export{array, CallersStream("ToDLPack", device, stream)});
  std::byte* data = ArrayAccess::Acquire(array, Access::kWrite);
  QueuedWork queued;
  ArrayAccess::ListQueuedWork(array, Access::kWrite, queued);
  for (const Event& event : queued.events) exported->consumer.WaitFor(event);

  exported->tensor = {
      .dl_tensor = {.data = data,
                    .device = {device.is_gpu() ? kDLCUDA : kDLCPU, std::max(device.index(), 0)},
                    .ndim = static_cast<int>(exported->shape.size()),
                    .dtype = ToDLType(array.dtype()),
                    .shape = exported->shape.data(),
                    .strides = exported->strides.data()},
      .manager_ctx = exported.get(),
      .deleter = DeleteExport};
  return &exported.release()->tensor;
}

NDArray FromDLPack(DLManagedTensor* tensor, GpuStream stream) {
  if (tensor == nullptr || tensor->dl_tensor.ndim < 0 ||
      (tensor->dl_tensor.ndim > 0 && tensor->dl_tensor.shape == nullptr)) {
    Refuse("FromDLPack got a null or malformed tensor. Pass what the other library exported.");
  }
  const DLTensor& given = tensor->dl_tensor;
  // Empty until nothing can be refused any more.
  using Holder = std::shared_ptr<DLManagedTensor>;
  const auto owner = std::make_shared<Holder>();
  NDArray array = NDArray::Wrap(static_cast<std::byte*>(given.data) + given.byte_offset,
                                Shape(given.shape, given.shape + given.ndim),
                                FromDLType(given.dtype), FromDLDevice(given.device), stream, owner);
  RequireRowMajor(array, given.strides);
  if (tensor->deleter != nullptr) *owner = Holder(tensor, tensor->deleter);
  return array;
}

}  // namespace kvstore
