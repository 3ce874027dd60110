#include <algorithm>
#include <utility>

#include "kvstore/ops.h"
#include "ndarray/access.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/kernels.h"
#include "ndarray/work.h"

namespace kvstore {
namespace {

// Returns `indices` as int64, after checking that each is in [0, limit).
NDArray CheckedIndices(const char* op, const NDArray& indices, std::int64_t limit) {
  if (!IsInteger(indices.dtype())) {
    Refuse(op, " needs integer indices, but got ", Describe(indices),
           ". Convert them with AsType.");
  }
  NDArray wide = As(DType::kInt64, indices);
  const NDArray on_cpu = wide.To(cpu());
  for (const std::int64_t index : on_cpu.Read<std::int64_t>()) {
    if (index < 0 || index >= limit) {
      Refuse(op, ": index ", index, " is out of range. Keep 0 <= index < ", limit, ".");
    }
  }
  return wide;
}

}  // namespace

NDArray OneHot(const NDArray& indices, std::int64_t classes, DType dtype) {
  if (classes < 1) Refuse("OneHot got ", classes, " classes. Give at least 1.");
  const NDArray checked = CheckedIndices("OneHot", indices, classes);
  Shape shape = indices.shape();
  shape.push_back(classes);
  NDArray out = NDArray::Zeros(std::move(shape), dtype, indices.device());
  VisitDType(dtype, [&]<typename T>(std::type_identity<T>) {
    Work work(out.device());
    work.ForEach(checked.size(), kernels::SetOnes<T>{work.Write<T>(out),
                                                     work.Read<std::int64_t>(checked), classes});
  });
  return out;
}

NDArray Take(const NDArray& a, const NDArray& indices) {
  RequireAnAxis("Take", a);
  const std::int64_t rows = a.shape().front();
  if (indices.device().is_gpu()) RequireSameDevice("Take", a, indices);
  const NDArray checked = CheckedIndices("Take", indices, rows).To(a.device());
  Shape shape = indices.shape();
  shape.insert(shape.end(), a.shape().begin() + 1, a.shape().end());
  NDArray out = NDArray::Empty(std::move(shape), a.dtype(), a.device());
  if (out.size() == 0) return out;

  if (a.device().is_gpu()) {
    VisitDType(a.dtype(), [&]<typename T>(std::type_identity<T>) {
      Work work(a.device());
      work.stream().Launch(out.size(),
                           kernels::TakeRows<T>{work.Write<T>(out), work.Read<T>(a),
                                                work.Read<std::int64_t>(checked), a.size() / rows});
    });
    return out;
  }
  const std::size_t row_bytes = a.nbytes() / rows;
  const std::byte* source = ArrayAccess::Acquire(a, Access::kRead);
  std::byte* target = ArrayAccess::Acquire(out, Access::kWrite);
  for (const std::int64_t index : checked.Read<std::int64_t>()) {
    target = std::copy_n(source + index * row_bytes, row_bytes, target);
  }
  return out;
}

}  // namespace kvstore
