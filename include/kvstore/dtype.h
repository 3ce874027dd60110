#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kvstore/export.h"

namespace kvstore {

// The values are part of the wire format and the plug-in ABI.
enum class DType : std::uint8_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kInt32 = 4,
  kInt64 = 5,
};

// Bytes per element.
KVSTORE_API std::size_t SizeOf(DType dtype);
// "float32", "bfloat16" and so on.
KVSTORE_API std::string_view NameOf(DType dtype);

// The half types are storage only; NDArray::AsType converts them.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

template <typename T>
constexpr DType DTypeOf() = delete;
// clang-format off
template <> constexpr DType DTypeOf<float>() { return DType::kFloat32; }
template <> constexpr DType DTypeOf<double>() { return DType::kFloat64; }
template <> constexpr DType DTypeOf<Float16>() { return DType::kFloat16; }
template <> constexpr DType DTypeOf<BFloat16>() { return DType::kBFloat16; }
template <> constexpr DType DTypeOf<std::int32_t>() { return DType::kInt32; }
template <> constexpr DType DTypeOf<std::int64_t>() { return DType::kInt64; }
// clang-format on

}  // namespace kvstore
