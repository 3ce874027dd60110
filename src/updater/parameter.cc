#include "updater/parameter.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"

namespace kvstore {
namespace {

// If true, whatever the earlier owners did with the bytes happened before this call returned.
bool IsSoleOwner(const Buffer& buffer) {
  // use_count() orders nothing, but dropping a copy acquires from those dropped before it. A fence
  // would do too, but ThreadSanitizer does not understand fences.
  const std::shared_ptr<void> copy = buffer.owner;
  return copy.use_count() == 2;
}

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
    : dtype_(dtype),
      count_(count),
      pool_(&pool),
      value_(pool.Take(static_cast<std::size_t>(count) * SizeOf(dtype))) {
  if (initial != nullptr) {
    std::copy_n(initial, value_.size, value_.data);
  } else {
    std::fill_n(value_.data, value_.size, std::byte{0});
  }
}

absl::Status Parameter::Update(const Rule& rule, const BlockInfo& block, Gradients gradients) {
  if (IsInteger(dtype_) && !rule.traits().accepts_integers) {
    return absl::InvalidArgumentError(absl::StrCat(
        "key '", std::string(block.key), "' is ", std::string(NameOf(dtype_)), ", but optimizer '",
        rule.name(), "', as it is set, needs floating point. Use a floating-point key, or ",
        "'add' or 'assign' without 'mean'."));
  }
  if (count_ == 0) return absl::OkStatus();

  if (rule.name() != rule_name_) {
    rule_name_ = rule.name();
    state_.clear();
    state_memory_.clear();
    step_ = 0;
  }
  const bool has_new_state = GrowState(rule);

  const bool replaces = rule.ReplacesValue();
  const bool needs_master = !replaces && ComputeDType(dtype_) != dtype_;
  if (!needs_master) {
    master_ = {};
  } else if (master_.data == nullptr) {
    MakeMaster();
  }
  if (!IsSoleOwner(value_)) {
    value_ = replaces || needs_master ? pool_->Take(value_.size) : pool_->CopyOf(value_);
  }

  const BlockUpdate update = {
      .block = block,
      .dtype = dtype_,
      .count = count_,
      .step = ++step_,
      .gradients = gradients,
      .weight = needs_master ? master_.data : value_.data,
      .state = std::span(state_).first(rule.traits().num_states),
  };
  absl::Status status = has_new_state ? rule.ApplyWithNewState(update) : rule.Apply(update);
  // Also after a failure, since value_ may be a fresh buffer.
  if (needs_master) {
    VisitHalf(dtype_, [&]<typename Half>(Half) {
      ForEach(count_, NarrowToHalves<Half>{Elements<float>(master_), Elements<Half>(value_)});
    });
  }
  return status;
}

bool Parameter::GrowState(const Rule& rule) {
  const int num_states = rule.traits().num_states;
  if (std::ssize(state_) < num_states) state_.resize(num_states);
  bool grew = false;
  for (int slot = 0; slot < num_states; ++slot) {
    if (state_[slot] != nullptr || !rule.UsesState(slot)) continue;
    const Buffer& array = state_memory_.emplace_back(AllocateBuffer(ComputeBytes()));
    std::fill_n(array.data, array.size, std::byte{0});
    state_[slot] = array.data;
    grew = true;
  }
  return grew;
}

void Parameter::MakeMaster() {
  master_ = AllocateBuffer(ComputeBytes());
  VisitHalf(dtype_, [&]<typename Half>(Half) {
    ForEach(count_, WidenHalves<Half>{Elements<Half>(value_), Elements<float>(master_)});
  });
}

std::size_t Parameter::ComputeBytes() const {
  return static_cast<std::size_t>(count_) * SizeOf(ComputeDType(dtype_));
}

}  // namespace kvstore
