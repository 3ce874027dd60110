#include "updater/parameter.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"
#include "updater/gradient_sum.h"

namespace kvstore {
namespace {

template <typename Half>
struct WidenHalves {
  const Half* in;
  float* out;
  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Widen(in[i]); }
};

template <typename Half>
struct NarrowToHalves {
  const float* in;
  Half* out;
  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Narrow<Half>(in[i]); }
};

template <typename T>
T* Elements(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.data);
}

template <typename Function>
void VisitHalf(DType dtype, const Function& function) {
  dtype == DType::kFloat16 ? function(Float16{}) : function(BFloat16{});
}

}  // namespace

Parameter::Parameter(DType dtype, std::int64_t count, const std::byte* initial, BufferPool& pool)
    : Parameter(dtype, count, {.value = pool.Take(static_cast<std::size_t>(count) * SizeOf(dtype))},
                pool) {
  if (initial != nullptr) {
    std::copy_n(initial, value().size, value().data);
  } else {
    std::fill_n(value().data, value().size, std::byte{0});
  }
}

Parameter::Parameter(DType dtype, std::int64_t count, BlockImage image, BufferPool& pool)
    : dtype_(dtype), count_(count), pool_(&pool), image_(std::move(image)) {}

bool Parameter::HasOnlyValue() const {
  const auto missing = [](const Buffer& array) { return array.data == nullptr; };
  return missing(image_.master) && std::ranges::all_of(image_.state, missing);
}

absl::Status Parameter::Update(const Rule& rule, const BlockInfo& block, Gradients gradients) {
  return Apply(rule, {.block = block,
                      .gradients = gradients,
                      .gradient_dtype = dtype_,
                      .contributors = static_cast<int>(gradients.size())});
}

Buffer Parameter::Sum(const BlockInfo& block, Gradients gradients) const {
  Buffer sum = pool_->Take(ComputeBytes());
  StoreGradient({.block = block,
                 .dtype = dtype_,
                 .count = count_,
                 .gradients = gradients,
                 .gradient_dtype = dtype_,
                 .contributors = static_cast<int>(gradients.size())},
                /*mean=*/false, ComputeDType(dtype_), sum.data);
  return sum;
}

absl::Status Parameter::UpdateWithSum(const Rule& rule, const BlockInfo& block,
                                      const std::byte* sum, int contributors) {
  return Apply(rule, {.block = block,
                      .gradients = {&sum, 1},
                      .gradient_dtype = ComputeDType(dtype_),
                      .contributors = contributors});
}

void Parameter::TakeResult(const Rule& rule, const std::byte* value) {
  if (count_ == 0) return;
  BeginStep(rule);
  if (!IsSoleOwner(image_.value.owner)) image_.value = pool_->Take(image_.value.size);
  std::copy_n(value, image_.value.size, image_.value.data);
}

void Parameter::BeginStep(const Rule& rule) {
  if (rule.name() != image_.rule)
    image_ = {std::move(image_.value), std::move(image_.master), {}, rule.name()};
  if (rule.ReplacesValue()) image_.master = {};
  ++image_.step;
}

absl::Status Parameter::Apply(const Rule& rule, BlockUpdate update) {
  if (IsInteger(dtype_) && !rule.traits().accepts_integers) {
    return absl::InvalidArgumentError(
        absl::StrCat("key '", std::string(update.block.key), "' is ", std::string(NameOf(dtype_)),
                     ", but optimizer '", rule.name(),
                     "', as it is set, needs floating point. Use a floating-point key, or ",
                     "'add' or 'assign' without 'mean'."));
  }
  if (count_ == 0) return absl::OkStatus();

  BeginStep(rule);
  const bool has_new_state = GrowState(rule);
  const bool needs_master = !rule.ReplacesValue() && ComputeDType(dtype_) != dtype_;
  if (needs_master && image_.master.data == nullptr) MakeMaster();
  if ((rule.ReplacesValue() || needs_master) && !IsSoleOwner(image_.value.owner)) {
    image_.value = pool_->Take(image_.value.size);
  }
  absl::InlinedVector<std::byte*, 4> state;
  for (Buffer& array : std::span(image_.state).first(rule.traits().num_states)) {
    state.push_back(Writable(array));
  }

  update.dtype = dtype_;
  update.count = count_;
  update.step = image_.step;
  update.weight = Writable(needs_master ? image_.master : image_.value);
  update.state = state;
  absl::Status status = has_new_state ? rule.ApplyWithNewState(update) : rule.Apply(update);
  // Also after a failure, since the value may be a fresh buffer.
  if (needs_master) {
    VisitHalf(dtype_, [&]<typename Half>(Half) {
      ForEach(count_,
              NarrowToHalves<Half>{Elements<float>(image_.master), Elements<Half>(value())});
    });
  }
  return status;
}

std::byte* Parameter::Writable(Buffer& array) {
  if (array.data != nullptr && !IsSoleOwner(array.owner)) array = pool_->CopyOf(array);
  return array.data;
}

bool Parameter::GrowState(const Rule& rule) {
  const int num_states = rule.traits().num_states;
  if (std::ssize(image_.state) < num_states) image_.state.resize(num_states);
  bool grew = false;
  for (int slot = 0; slot < num_states; ++slot) {
    Buffer& array = image_.state[slot];
    if (array.data != nullptr || !rule.UsesState(slot)) continue;
    array = pool_->Take(ComputeBytes());
    std::fill_n(array.data, array.size, std::byte{0});
    grew = true;
  }
  return grew;
}

void Parameter::MakeMaster() {
  image_.master = pool_->Take(ComputeBytes());
  VisitHalf(dtype_, [&]<typename Half>(Half) {
    ForEach(count_, WidenHalves<Half>{Elements<Half>(value()), Elements<float>(image_.master)});
  });
}

std::size_t Parameter::ComputeBytes() const {
  return static_cast<std::size_t>(count_) * SizeOf(ComputeDType(dtype_));
}

}  // namespace kvstore
