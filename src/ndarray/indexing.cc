#include <algorithm>
#include <utility>

#include "kvstore/ops.h"
#include "ndarray/access.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"

namespace kvstore {
namespace {

// `indices` as int64, each of them in [0, limit).
NDArray CheckedIndices(const char* op, const NDArray& indices, std::int64_t limit) {
  if (!IsInteger(indices.dtype())) {
    Refuse(op, " needs integer indices, but got ", Describe(indices),
           ". Convert them with AsType.");
  }
  NDArray wide = As(DType::kInt64, indices);
  for (const std::int64_t index : wide.Read<std::int64_t>()) {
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
  NDArray out = NDArray::Zeros(std::move(shape), dtype);
  VisitDType(dtype, [&]<typename T>(std::type_identity<T>) {
    T* row = out.Write<T>().data();
    for (const std::int64_t index : checked.Read<std::int64_t>()) {
      row[index] = Narrow<T>(1);
      row += classes;
    }
  });
  return out;
}

NDArray Take(const NDArray& a, const NDArray& indices) {
  RequireAnAxis("Take", a);
  const std::int64_t rows = a.shape().front();
  const NDArray checked = CheckedIndices("Take", indices, rows);
  Shape shape = indices.shape();
  shape.insert(shape.end(), a.shape().begin() + 1, a.shape().end());
  NDArray out = NDArray::Empty(std::move(shape), a.dtype());

  const std::size_t row_bytes = rows == 0 ? 0 : a.nbytes() / rows;
  const std::byte* source = ArrayAccess::Acquire(a, Access::kRead);
  std::byte* target = ArrayAccess::Acquire(out, Access::kWrite);
  for (const std::int64_t index : checked.Read<std::int64_t>()) {
    target = std::copy_n(source + index * row_bytes, row_bytes, target);
  }
  return out;
}

}  // namespace kvstore
