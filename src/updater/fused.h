#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "ndarray/element.h"
#include "updater/steps.h"

// Kernels that sum gradients and hand each element to a sink, in one pass over memory. A sink takes
// (i, gradient) for one element, or (i, terms) for a Pack of them from i on. gradient_sum.h runs
// them, on the updating thread or on a GPU.
namespace kvstore {

// The type in which elements stored as T are summed. Integers become unsigned, so that sums wrap.
template <typename T>
using SumType = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                            std::type_identity<ComputeType<T>>>::type;

// A GPU reaches its memory's bandwidth only if each thread moves this much at a time.
inline constexpr std::size_t kPackBytes = 16;

template <typename T>
inline constexpr int kPackSize = kPackBytes / sizeof(T);

template <typename T, int kSize = kPackSize<T>>
struct alignas(sizeof(T) * kSize) Pack {
  T at[kSize];

  KV_HOST_DEVICE static Pack Load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  KV_HOST_DEVICE void Store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
};

// The gradients of one update on a GPU: a list with one from each GPU, of type T or a half type.
template <typename T>
struct Terms {
  static constexpr int kMost = 32;

  const std::byte* gradients[kMost];
  int count;
  DType dtype;
  // For floating point, the sum is divided by 1 or the contributors, and multiplied by 1 or -1.
  T divisor, sign;

  template <int kSize>
  KV_HOST_DEVICE Pack<T, kSize> Sum(std::int64_t i) const {
    Pack<T, kSize> sum = Load<kSize>(gradients[0], i);
    for (int term = 1; term < count; ++term) {
      const Pack<T, kSize> next = Load<kSize>(gradients[term], i);
      for (int lane = 0; lane < kSize; ++lane) sum.at[lane] += next.at[lane];
    }
    if constexpr (std::is_floating_point_v<T>) {
      for (T& value : sum.at) value = (divisor == 1 ? value : value / divisor) * sign;
    }
    return sum;
  }

 private:
  template <int kSize>
  KV_HOST_DEVICE Pack<T, kSize> Load(const std::byte* gradient, std::int64_t i) const {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::kFloat16) return LoadHalves<Float16, kSize>(gradient, i);
      if (dtype == DType::kBFloat16) return LoadHalves<BFloat16, kSize>(gradient, i);
    }
    return Pack<T, kSize>::Load(reinterpret_cast<const T*>(gradient) + i);
  }

  template <typename Half, int kSize>
  KV_HOST_DEVICE static Pack<T, kSize> LoadHalves(const std::byte* gradient, std::int64_t i) {
    const auto halves = Pack<Half, kSize>::Load(reinterpret_cast<const Half*>(gradient) + i);
    Pack<T, kSize> wide;
    for (int lane = 0; lane < kSize; ++lane) wide.at[lane] = Widen(halves.at[lane]);
    return wide;
  }
};

// A sink that gives the gradient to an optimizer.
template <typename T, typename Step>
struct ApplyStep {
  Step step;
  T* weight;
  T* state[kMostStates];

  KV_HOST_DEVICE void operator()(std::int64_t i, T gradient) const {
    Element<T> e{weight[i]};
    ForUsedSlots([&](int slot) { e.state[slot] = state[slot][i]; });
    step(gradient, e);
    weight[i] = e.weight;
    ForUsedSlots([&](int slot) { state[slot][i] = e.state[slot]; });
  }

  // All loads come first, so that they are in flight together.
  KV_HOST_DEVICE void operator()(std::int64_t i, const Terms<T>& terms) const {
    Pack<T> weights = Pack<T>::Load(weight + i);
    Pack<T> states[kMostStates];
    ForUsedSlots([&](int slot) { states[slot] = Pack<T>::Load(state[slot] + i); });
    const Pack<T> gradients = terms.template Sum<kPackSize<T>>(i);
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      Element<T> e{weights.at[lane]};
      ForUsedSlots([&](int slot) { e.state[slot] = states[slot].at[lane]; });
      step(gradients.at[lane], e);
      weights.at[lane] = e.weight;
      ForUsedSlots([&](int slot) { states[slot].at[lane] = e.state[slot]; });
    }
    weights.Store(weight + i);
    ForUsedSlots([&](int slot) { states[slot].Store(state[slot] + i); });
  }

 private:
  template <typename F>
  KV_HOST_DEVICE static void ForUsedSlots(const F& f) {
    if constexpr (Step::Uses(0)) f(0);
    if constexpr (Step::Uses(1)) f(1);
    if constexpr (Step::Uses(2)) f(2);
  }
};

// A sink that stores the gradient.
template <typename Stored>
struct StoreSum {
  using T = SumType<Stored>;
  Stored* out;

  KV_HOST_DEVICE void operator()(std::int64_t i, T gradient) const { out[i] = Rounded(gradient); }

  KV_HOST_DEVICE void operator()(std::int64_t i, const Terms<T>& terms) const {
    const Pack<T> sum = terms.template Sum<kPackSize<T>>(i);
    Pack<Stored, kPackSize<T>> rounded;
    for (int lane = 0; lane < kPackSize<T>; ++lane) rounded.at[lane] = Rounded(sum.at[lane]);
    rounded.Store(out + i);
  }

 private:
  KV_HOST_DEVICE static Stored Rounded(T sum) {
    return Narrow<Stored>(static_cast<ComputeType<Stored>>(sum));
  }
};

// The GPU's loop. The first `packs` iterations take a Pack each, and the rest one element each.
template <typename T, typename Sink>
struct FusedKernel {
  static constexpr bool kJoinsLaunches = true;

  Terms<T> terms;
  Sink sink;
  std::int64_t packs;

  KV_HOST_DEVICE void operator()(std::int64_t i) const {
    if (i < packs) return sink(i * kPackSize<T>, terms);
    const std::int64_t element = packs * kPackSize<T> + (i - packs);
    sink(element, terms.template Sum<1>(element).at[0]);
  }
};

}  // namespace kvstore
