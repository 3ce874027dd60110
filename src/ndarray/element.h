#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "device/host_device.h"
#include "kvstore/dtype.h"

// The element types: dispatch from a DType to a C++ type, and bit-exact conversion of the half
// types. All code that computes on elements uses these pure functions, on the CPU or a GPU.
namespace kvstore {

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// The type in which arithmetic on T is done.
template <typename T>
using ComputeType = std::conditional_t<kIsHalf<T>, float, T>;

constexpr DType ComputeDType(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? DType::kFloat32 : dtype;
}

constexpr bool IsInteger(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

[[noreturn]] void ThrowUnknownDType(DType dtype);

// Returns f(std::type_identity<T>{}) for the T that `dtype` stands for.
template <typename F>
decltype(auto) VisitDType(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat32:
      return f(std::type_identity<float>{});
    case DType::kFloat64:
      return f(std::type_identity<double>{});
    case DType::kFloat16:
      return f(std::type_identity<Float16>{});
    case DType::kBFloat16:
      return f(std::type_identity<BFloat16>{});
    case DType::kInt32:
      return f(std::type_identity<std::int32_t>{});
    case DType::kInt64:
      return f(std::type_identity<std::int64_t>{});
  }
  ThrowUnknownDType(dtype);
}

namespace half {

inline constexpr std::int32_t kFloatInfinity = 0x7f800000;
// The exponent's bias is 127 in float32 and 15 in float16.
inline constexpr std::int32_t kRebias = (127 - 15) << 23;

// GCC turns ?: into a branch around floating-point work, and then cannot vectorise the loop.
KV_HOST_DEVICE inline std::int32_t Select(bool condition, std::int32_t yes, std::int32_t no) {
  const std::int32_t mask = -static_cast<std::int32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// Drops the low `count` bits, rounding to nearest even. A carry runs on into the exponent.
KV_HOST_DEVICE inline std::int32_t RoundOff(std::int32_t magnitude, int count) {
  const auto bits = static_cast<std::uint32_t>(magnitude);
  const std::uint32_t odd = (bits >> count) & 1;
  return static_cast<std::int32_t>((bits + (1U << (count - 1)) - 1 + odd) >> count);
}

KV_HOST_DEVICE inline std::uint16_t WithSignOf(float value, std::int32_t magnitude) {
  const std::int32_t sign = (std::bit_cast<std::int32_t>(value) >> 16) & 0x8000;
  return static_cast<std::uint16_t>(sign | magnitude);
}

KV_HOST_DEVICE inline float FromFloat16(Float16 value) {
  const std::int32_t magnitude = value.bits & 0x7fff;
  const std::int32_t normal = (magnitude << 13) + kRebias;
  const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::int32_t finite = Select(magnitude < 0x0400, subnormal, normal);
  const std::int32_t bits = Select(magnitude >= 0x7c00, normal | kFloatInfinity, finite);
  return std::bit_cast<float>(bits | ((value.bits & 0x8000) << 16));
}

KV_HOST_DEVICE inline Float16 ToFloat16(float value) {
  constexpr std::int32_t kSmallestNormal = 0x38800000;  // 2^-14
  constexpr std::int32_t kTooLarge = 0x47800000;        // 2^16
  const std::int32_t magnitude = std::bit_cast<std::int32_t>(value) & 0x7fffffff;
  const std::int32_t normal = RoundOff(magnitude - kRebias, 13);
  // Floats next to 0.5 lie 2^-24 apart, as subnormals do, so the addition does the rounding.
  const std::int32_t subnormal =
      std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
      std::bit_cast<std::int32_t>(0.5F);
  const std::int32_t payload = (magnitude >> 13) & 0x03ff;
  const std::int32_t nan = 0x7c00 | Select(payload == 0, 0x0200, payload);
  std::int32_t bits = Select(magnitude < kSmallestNormal, subnormal, normal);
  bits = Select(magnitude >= kTooLarge, 0x7c00, bits);
  return {WithSignOf(value, Select(magnitude > kFloatInfinity, nan, bits))};
}

KV_HOST_DEVICE inline BFloat16 ToBFloat16(float value) {
  const std::int32_t magnitude = std::bit_cast<std::int32_t>(value) & 0x7fffffff;
  const std::int32_t payload = (magnitude >> 16) & 0x007f;
  const std::int32_t nan = 0x7f80 | Select(payload == 0, 0x0040, payload);
  return {WithSignOf(value, Select(magnitude > kFloatInfinity, nan, RoundOff(magnitude, 16)))};
}

}  // namespace half

// Converts to the compute type, which is exact.
template <typename T>
KV_HOST_DEVICE ComputeType<T> Widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return half::FromFloat16(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(value.bits) << 16);
  } else {
    return value;
  }
}

// Rounds to nearest even. Narrow<T>(Widen(x)) has the bits of x, even for a NaN.
template <typename T>
KV_HOST_DEVICE T Narrow(ComputeType<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return half::ToFloat16(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return half::ToBFloat16(value);
  } else {
    return value;
  }
}

}  // namespace kvstore
