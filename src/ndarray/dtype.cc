#include "kvstore/dtype.h"

#include <array>
#include <string>

#include "kvstore/error.h"
#include "ndarray/element.h"

namespace kvstore {

void ThrowUnknownDType(DType dtype) {
  throw Error(ErrorCode::kInvalidArgument, std::to_string(static_cast<int>(dtype)) +
                                               " is not an element type. Use a DType constant.");
}

std::size_t SizeOf(DType dtype) {
  return VisitDType(dtype, []<typename T>(std::type_identity<T>) { return sizeof(T); });
}

std::string_view NameOf(DType dtype) {
  static constexpr std::array<std::string_view, 6> kNames = {"float32",  "float64", "float16",
                                                             "bfloat16", "int32",   "int64"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "unknown";
}

}  // namespace kvstore
