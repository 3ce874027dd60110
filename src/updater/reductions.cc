// The rules that have no state and work on every type: "add", "assign", and the minimum and maximum
// of the collective calls.

#include "device/copy.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"
#include "updater/built_in.h"
#include "updater/gradient_sum.h"

namespace kvstore {
namespace {

template <bool kIsMax>
std::shared_ptr<const Rule> MakeExtreme(OptionReader& options) {
  // Every rule takes the option "mean". This one has no sum to divide, and ignores it.
  options.Flag(kMeanOption);
  const RuleTraits traits = {.accepts_integers = true, .replaces_value = true};
  return MakeRule(options, traits, [](const BlockUpdate& update) {
    VisitDType(update.dtype, [&]<typename Stored>(std::type_identity<Stored>) {
      auto* out = reinterpret_cast<Stored*>(update.weight);
      const auto* so_far = reinterpret_cast<const Stored*>(update.gradients[0]);
      if (update.gradients.size() == 1) {
        CopyWithin(update.stream, update.weight, update.gradients[0],
                   update.count * sizeof(Stored));
      }
      for (const std::byte* gradient : update.gradients.subspan(1)) {
        const auto* next = reinterpret_cast<const Stored*>(gradient);
        ForEach(update.stream, update.count, PickExtreme<Stored, kIsMax>{so_far, next, out});
        so_far = out;
      }
    });
  });
}

}  // namespace

std::shared_ptr<const Rule> MakeAdd(OptionReader& options) {
  const bool mean = options.Flag(kMeanOption);
  return MakeRule(options, {.accepts_integers = !mean}, [mean](const BlockUpdate& update) {
    VisitDType(update.dtype, [&]<typename Stored>(std::type_identity<Stored>) {
      using T = SumType<Stored>;
      RunStep<T>(update, {.mean = mean}, AddStep<T>{});
    });
  });
}

std::shared_ptr<const Rule> MakeAssign(OptionReader& options) {
  const bool mean = options.Flag(kMeanOption);
  const RuleTraits traits = {.accepts_integers = !mean, .replaces_value = true};
  return MakeRule(options, traits, [mean](const BlockUpdate& update) {
    StoreGradient(update, mean, update.dtype, update.weight);
  });
}

std::shared_ptr<const Rule> MakeMin(OptionReader& options) { return MakeExtreme<false>(options); }
std::shared_ptr<const Rule> MakeMax(OptionReader& options) { return MakeExtreme<true>(options); }

}  // namespace kvstore
