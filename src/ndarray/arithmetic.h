#pragma once

#include <cmath>
#include <concepts>
#include <type_traits>

#include "device/host_device.h"

// What each element-wise operation does to one element of a compute type. The loops in kernels.h
// call these pure functions, on the CPU and the GPU alike.
namespace kvstore::arithmetic {

// Signed overflow is undefined, so integers are added and multiplied as unsigned ones, which wrap.
template <typename T>
KV_HOST_DEVICE auto Wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(value);
  } else {
    return value;
  }
}

struct Negate {
  template <typename T>
  KV_HOST_DEVICE static T Of(T a) {
    return static_cast<T>(-Wrapping(a));
  }
};

struct Abs {
  template <typename T>
  KV_HOST_DEVICE static T Of(T a) {
    if constexpr (std::is_integral_v<T>) {
      return a < 0 ? Negate::Of(a) : a;
    } else {
      return std::abs(a);
    }
  }
};

struct Sqrt {
  KV_HOST_DEVICE static auto Of(std::floating_point auto a) { return std::sqrt(a); }
};

struct Exp {
  KV_HOST_DEVICE static auto Of(std::floating_point auto a) { return std::exp(a); }
};

struct Log {
  KV_HOST_DEVICE static auto Of(std::floating_point auto a) { return std::log(a); }
};

struct Add {
  static constexpr const char* kName = "operator+";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    return static_cast<T>(Wrapping(a) + Wrapping(b));
  }
};

struct Subtract {
  static constexpr const char* kName = "operator-";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    return static_cast<T>(Wrapping(a) - Wrapping(b));
  }
};

struct Multiply {
  static constexpr const char* kName = "operator*";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    return static_cast<T>(Wrapping(a) * Wrapping(b));
  }
};

// The caller rules out an integer divisor of 0.
struct Divide {
  static constexpr const char* kName = "operator/";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    if constexpr (std::is_integral_v<T>) {
      // The lowest integer divided by -1 would trap.
      if (b == -1) return Negate::Of(a);
    }
    return a / b;
  }
};

struct Maximum {
  static constexpr const char* kName = "Maximum";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    const T larger = a > b ? a : b;
    return std::isnan(a) ? a : larger;
  }
};

struct Minimum {
  static constexpr const char* kName = "Minimum";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    const T smaller = a < b ? a : b;
    return std::isnan(a) ? a : smaller;
  }
};

struct Greater {
  static constexpr const char* kName = "Greater";
  template <typename T>
  KV_HOST_DEVICE static T Of(T a, T b) {
    return a > b ? T{1} : T{0};
  }
};

}  // namespace kvstore::arithmetic
