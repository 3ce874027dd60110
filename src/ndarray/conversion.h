#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "ndarray/element.h"

// The element-wise kernel behind NDArray::AsType. Convert runs it through ForEach, on the calling
// thread or on a GPU.
namespace kvstore {

// Rounding twice to nearest can miss the nearest value. Rounding first to the odd neighbour cannot.
KV_HOST_DEVICE inline float RoundToOdd(float value) { return value; }

KV_HOST_DEVICE inline float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  const bool above = std::abs(nearest) > std::abs(value);
  const bool below = std::abs(nearest) < std::abs(value);
  const std::uint32_t truncated = std::bit_cast<std::uint32_t>(nearest) - (above ? 1 : 0);
  return std::bit_cast<float>(truncated | (above || below ? 1 : 0));
}

KV_HOST_DEVICE inline float RoundToOdd(std::int32_t value) {
  return RoundToOdd(static_cast<double>(value));
}

KV_HOST_DEVICE inline float RoundToOdd(std::int64_t value) {
  constexpr std::int64_t kExactInDouble = std::int64_t{1} << 53;
  constexpr std::int64_t kLowBits = (1 << 11) - 1;
  if ((value > kExactInDouble || value < -kExactInDouble) && (value & kLowBits) != 0) {
    value = (value & ~kLowBits) | (kLowBits + 1);
  }
  return RoundToOdd(static_cast<double>(value));
}

template <typename To, typename From>
KV_HOST_DEVICE To Saturate(From value) {
  constexpr To kMin = std::numeric_limits<To>::min();
  constexpr To kMax = std::numeric_limits<To>::max();
  if constexpr (std::is_integral_v<From>) {
    return static_cast<To>(std::clamp<std::int64_t>(value, kMin, kMax));
  } else {
    // The limit is a power of two, and so exact in From, which kMax need not be.
    constexpr From kLimit = -static_cast<From>(kMin);
    if (std::isnan(value)) return 0;
    if (value >= kLimit) return kMax;
    return value <= -kLimit ? kMin : static_cast<To>(value);
  }
}

template <typename To, typename From>
struct Conversion {
  // A list push of half keys rounds each key's master copy, so those launches are joined.
  static constexpr bool kJoinsLaunches = kIsHalf<To> && std::is_same_v<From, float>;

  To* target;
  const From* source;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const ComputeType<From> value = Widen(source[i]);
    if constexpr (kIsHalf<To>) {
      target[i] = Narrow<To>(RoundToOdd(value));
    } else if constexpr (std::is_integral_v<To>) {
      target[i] = Saturate<To>(value);
    } else {
      target[i] = static_cast<To>(value);
    }
  }
};

}  // namespace kvstore
