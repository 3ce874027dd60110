#include "worker/key_table.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "ndarray/access.h"
#include "ndarray/element.h"

namespace kvstore {
namespace {

absl::Status CheckArray(const KeySpec& key, const NDArray* array, const char* what) {
  if (array == nullptr || (array->dtype() == key.dtype() && array->shape() == key.shape())) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is %s, but the %s is %s. Pass an array of the key's shape and type (see Reshape and "
      "AsType).",
      key.Label(), Describe(key.dtype(), key.shape()), what,
      Describe(array->dtype(), array->shape())));
}

// One block's reply would overwrite part of another block's gradient before it is sent.
bool PartlyOverlap(const NDArray& source, const NDArray& target) {
  const auto a = reinterpret_cast<std::uintptr_t>(ArrayAccess::Bytes(source).data);
  const auto b = reinterpret_cast<std::uintptr_t>(ArrayAccess::Bytes(target).data);
  return a != b && (a < b ? b - a : a - b) < source.nbytes();
}

}  // namespace

KeyTable::KeyTable(bool has_rounds) {
  if (!has_rounds) return;
  fallback_ =
      std::make_shared<Optimizer>("assign", Options{}, RuleTraits{.accepts_integers = true}, 0);
}

RuleTraits KeyTable::TraitsFor(const std::string& key) const {
  const std::shared_ptr<const Optimizer>& optimizer = optimizers_.For(key);
  return optimizer ? optimizer->traits : RuleTraits{};
}

std::shared_ptr<const KeySpec> KeyTable::Find(const std::string& key) const {
  const auto found = keys_.find(key);
  return found != keys_.end() ? found->second : nullptr;
}

absl::StatusOr<Call> KeyTable::MakeCall(const std::string& key, Op op, const NDArray* source,
                                        const NDArray* target, int priority) const {
  Call call{.key = Find(key), .op = op, .source = source, .target = target, .priority = priority};
  if (!call.key) {
    return absl::NotFoundError(
        absl::StrFormat("key '%s' is unknown. Call Init for it first, on every worker.", key));
  }
  KV_RETURN_IF_ERROR(CheckArray(*call.key, source, "gradient"));
  KV_RETURN_IF_ERROR(CheckArray(*call.key, target, "output"));
  if (source != nullptr && target != nullptr && PartlyOverlap(*source, *target)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s: the gradient and the output overlap in part. Pass one array, or two separate ones.",
        call.key->Label()));
  }
  if (Pushes(op)) {
    auto optimizer = OptimizerFor(*call.key);
    KV_RETURN_IF_ERROR(optimizer.status());
    call.settings = *std::move(optimizer);
  }
  return call;
}

absl::StatusOr<std::shared_ptr<const Optimizer>> KeyTable::OptimizerFor(const KeySpec& key) const {
  const std::shared_ptr<const Optimizer>& chosen = optimizers_.For(key.name());
  const std::shared_ptr<const Optimizer>& optimizer = chosen ? chosen : fallback_;
  if (!optimizer) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has no optimizer, and dist_async has no rounds whose sum could replace its value. Call "
        "SetOptimizer first; \"add\" and \"assign\" are the simplest.",
        key.Label()));
  }
  if (IsInteger(key.dtype()) && !optimizer->traits.accepts_integers) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is %s, which optimizer '%s' cannot update with its options. Give this key \"add\" or "
        "\"assign\", without \"mean\".",
        key.Label(), std::string(NameOf(key.dtype())), optimizer->name));
  }
  if (optimizer->traits.whole_tensor && key.num_blocks() > 1) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is split into blocks, but optimizer '%s' needs it whole. On worker 0, call "
        "SetOptimizer before Init, or pass {.unsplit = true} to Init.",
        key.Label(), optimizer->name));
  }
  return optimizer;
}

}  // namespace kvstore
