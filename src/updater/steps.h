#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "ndarray/element.h"

// What each built-in optimizer does to one element, on the CPU and the GPU alike. A step says which
// state slots it Uses, and ApplyStep loads and stores those. The rules run them through RunStep, on
// the updating thread; kernels.cu compiles them for GPUs.
namespace kvstore {

inline constexpr int kMostStates = 3;

template <typename T>
struct Element {
  T weight;
  T state[kMostStates];
};

// Without the test, an infinite weight would turn into NaN even with no decay.
template <typename T>
KV_HOST_DEVICE T WithDecay(T gradient, T weight, T weight_decay) {
  return weight_decay != 0 ? gradient + weight_decay * weight : gradient;
}

template <typename T>
struct AddStep {
  static constexpr bool Uses(int /*slot*/) { return false; }
  KV_HOST_DEVICE void operator()(T gradient, Element<T>& e) const { e.weight += gradient; }
};

template <typename T, bool kHasMomentum>
struct SgdStep {
  T lr, weight_decay, momentum, undamped;
  bool nesterov;

  static constexpr bool Uses(int slot) { return kHasMomentum && slot == 0; }
  KV_HOST_DEVICE void operator()(T gradient, Element<T>& e) const {
    T direction = WithDecay(gradient, e.weight, weight_decay);
    if constexpr (kHasMomentum) {
      T& velocity = e.state[0];
      velocity = momentum * velocity + undamped * direction;
      direction = nesterov ? direction + momentum * velocity : velocity;
    }
    e.weight -= lr * direction;
  }
};

template <typename T, bool kAmsGrad>
struct AdamStep {
  T beta1, one_minus_beta1, beta2, one_minus_beta2, eps;
  // Adam's decay goes through the gradient, and AdamW's shrinks the weight.
  T weight_decay, shrink;
  // These hold the two bias corrections.
  T step_size, root_scale;

  static constexpr bool Uses(int slot) { return slot < 2 || kAmsGrad; }
  KV_HOST_DEVICE void operator()(T gradient, Element<T>& e) const {
    auto& [average, square_average, largest] = e.state;
    const T g = WithDecay(gradient, e.weight, weight_decay);
    average = beta1 * average + one_minus_beta1 * g;
    square_average = beta2 * square_average + one_minus_beta2 * g * g;
    T v = square_average;
    if constexpr (kAmsGrad) largest = v = v < largest ? largest : v;
    e.weight = shrink * e.weight - step_size * average / (std::sqrt(v) * root_scale + eps);
  }
};

template <typename T>
struct AdagradStep {
  T lr, weight_decay, eps;

  static constexpr bool Uses(int slot) { return slot == 0; }
  KV_HOST_DEVICE void operator()(T gradient, Element<T>& e) const {
    T& square_sum = e.state[0];
    const T g = WithDecay(gradient, e.weight, weight_decay);
    square_sum += g * g;
    e.weight -= lr * g / (std::sqrt(square_sum) + eps);
  }
};

enum RmsPropSlot { kSquareAverage, kVelocity, kAverage };

template <typename T, bool kHasMomentum, bool kCentered>
struct RmsPropStep {
  T lr, alpha, one_minus_alpha, eps, weight_decay, momentum;

  static constexpr bool Uses(int slot) {
    return slot == kSquareAverage || (slot == kVelocity ? kHasMomentum : kCentered);
  }
  KV_HOST_DEVICE void operator()(T gradient, Element<T>& e) const {
    auto& [square_average, velocity, average] = e.state;
    const T g = WithDecay(gradient, e.weight, weight_decay);
    square_average = alpha * square_average + one_minus_alpha * g * g;
    T variance = square_average;
    if constexpr (kCentered) {
      average += one_minus_alpha * (g - average);
      variance -= average * average;
    }
    T direction = g / (std::sqrt(variance) + eps);
    if constexpr (kHasMomentum) velocity = direction += momentum * velocity;
    e.weight -= lr * direction;
  }
};

template <typename T>
struct FtrlStep {
  T inverse_lr, l1, beta, weight_decay;

  static constexpr bool Uses(int slot) { return slot < 2; }
  KV_HOST_DEVICE void operator()(T g, Element<T>& e) const {
    T& z = e.state[0];
    T& n = e.state[1];
    const T old_root = std::sqrt(n);
    n += g * g;
    const T root = std::sqrt(n);
    z += g - (root - old_root) * e.weight * inverse_lr;
    const T shrunk = (std::copysign(l1, z) - z) / ((beta + root) * inverse_lr + weight_decay);
    // This way round, a NaN shows in the weight and does not pass for sparsity.
    e.weight = std::abs(z) <= l1 ? 0 : shrunk;
  }
};

// Allreduce's min and max. `a` may be `out`.
template <typename Stored, bool kIsMax>
struct PickExtreme {
  const Stored* a;
  const Stored* b;
  Stored* out;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    const ComputeType<Stored> x = Widen(a[i]);
    const ComputeType<Stored> y = Widen(b[i]);
    bool takes_y = kIsMax ? y > x : y < x;
    if constexpr (!std::is_integral_v<Stored>) takes_y |= std::isnan(y);
    out[i] = Narrow<Stored>(takes_y ? y : x);
  }
};

}  // namespace kvstore
