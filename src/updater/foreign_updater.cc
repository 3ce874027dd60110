#include "updater/foreign_updater.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "ndarray/access.h"
#include "updater/plugin_options.h"

namespace kvstore {
namespace {

static_assert(KVSTORE_FLOAT32 == static_cast<int>(DType::kFloat32));
static_assert(KVSTORE_FLOAT64 == static_cast<int>(DType::kFloat64));

// The struct's original size. A later field is read only if struct_size covers it.
constexpr std::size_t kMinUpdaterSize =
    offsetof(KVStoreUpdater, deterministic) + sizeof(std::int32_t);

class ForeignUpdater {
 public:
  ForeignUpdater(const KVStoreUpdater& declared, std::shared_ptr<void> owner)
      : owner_(std::move(owner)),
        context_(declared.context),
        update_(declared.update),
        check_(declared.check) {
    for (const KVStoreOption& option : std::span(declared.defaults, declared.num_defaults)) {
      option_names_.emplace_back(option.name);
    }
  }

  void Update(UpdateArgs& args) const {
    // The ABI's pointers are the CPU's. RunUpdater copies replaced arrays back.
    args.weight = args.weight.To(cpu());
    args.gradient = args.gradient.To(cpu());
    for (NDArray& array : args.state) array = array.To(cpu());
    const auto elements = [](const NDArray& array) -> void* {
      return ArrayAccess::Bytes(array).data;
    };
    const std::string key(args.key);
    const std::vector<KVStoreOption> hyperparameters = InDeclaredOrder(args.hyperparameters);
    std::vector<void*> state(args.state.size());
    std::ranges::transform(args.state, state.begin(), elements);
    const KVStoreUpdateArgs plugin_args = {
        .struct_size = sizeof(KVStoreUpdateArgs),
        .key = key.c_str(),
        .key_size = key.size(),
        .offset = args.offset,
        .step = args.step,
        .hyperparameters = hyperparameters.data(),
        .dtype = static_cast<std::int32_t>(args.weight.dtype()),
        .ndim = static_cast<std::int32_t>(args.weight.shape().size()),
        .shape = args.weight.shape().data(),
        .size = args.weight.size(),
        .weight = elements(args.weight),
        .gradient = elements(args.gradient),
        .state = state.data(),
        .contributors = args.contributors,
        .ids = args.ids.size() > 0 ? args.ids.Read<std::int64_t>().data() : nullptr,
    };
    ThrowIfFailed(update_(context_, &plugin_args));
  }

  void Check(const Options& hyperparameters) const {
    ThrowIfFailed(check_(context_, InDeclaredOrder(hyperparameters).data()));
  }

 private:
  static void ThrowIfFailed(const char* message) {
    if (message != nullptr) throw Error(ErrorCode::kAborted, message);
  }

  std::vector<KVStoreOption> InDeclaredOrder(const Options& hyperparameters) const {
    std::vector<KVStoreOption> ordered;
    ordered.reserve(option_names_.size());
    for (const std::string& declared : option_names_) {
      for (const auto& [name, value] : hyperparameters) {
        if (name == declared) ordered.push_back(ToPluginOption(name, value));
      }
    }
    return ordered;
  }

  std::shared_ptr<void> owner_;
  void* context_;
  decltype(KVStoreUpdater::update) update_;
  decltype(KVStoreUpdater::check) check_;
  std::vector<std::string> option_names_;
};

}  // namespace

absl::StatusOr<Updater> ImportUpdater(const KVStoreUpdater* declared, std::shared_ptr<void> owner) {
  if (declared == nullptr || declared->struct_size < kMinUpdaterSize || declared->name == nullptr ||
      declared->update == nullptr ||
      (declared->defaults == nullptr && declared->num_defaults > 0)) {
    return absl::InvalidArgumentError(
        "a KVStoreUpdater is incomplete. Set struct_size, name and update, and defaults unless "
        "num_defaults is 0.");
  }
  absl::StatusOr<Options> defaults =
      FromPluginOptions({declared->defaults, declared->num_defaults});
  KV_RETURN_IF_ERROR(
      WithContext(defaults.status(), absl::StrCat("updater '", declared->name, "'")));

  const ForeignUpdater foreign(*declared, std::move(owner));
  Updater updater = {.update = [foreign](UpdateArgs& args) { foreign.Update(args); },
                     .defaults = *std::move(defaults),
                     .num_states = declared->num_states,
                     .whole_tensor = declared->whole_tensor != 0,
                     .deterministic = declared->deterministic != 0};
  if (declared->check != nullptr) {
    updater.check = [foreign](const Options& hyperparameters) { foreign.Check(hyperparameters); };
  }
  return updater;
}

}  // namespace kvstore
