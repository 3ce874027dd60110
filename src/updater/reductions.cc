// The rules that have no state and work on every type: "add", "assign", and the minimum and maximum
// of the collective calls.

#include "device/copy.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"
#include "updater/built_in.h"
#include "updater/gradient_sum.h"

namespace kvstore {
namespace {

class Add final : public Rule {
 public:
  Add(const std::string& name, bool mean) : Rule(name, {.accepts_integers = !mean}), mean_(mean) {}

  absl::Status Apply(const BlockUpdate& update) const override {
    VisitDType(update.dtype, [&]<typename Stored>(std::type_identity<Stored>) {
      using T = SumType<Stored>;
      RunStep<T>(update, {.mean = mean_}, AddStep<T>{});
    });
    return absl::OkStatus();
  }

 private:
  bool mean_;
};

class Assign final : public Rule {
 public:
  Assign(const std::string& name, bool mean)
      : Rule(name, {.accepts_integers = !mean}), mean_(mean) {}

  absl::Status Apply(const BlockUpdate& update) const override {
    StoreGradient(update, mean_, update.dtype, update.weight);
    return absl::OkStatus();
  }

 private:
  bool ReplacesValue() const override { return true; }

  bool mean_;
};

template <bool kIsMax>
class Extreme final : public Rule {
 public:
  explicit Extreme(const std::string& name) : Rule(name, {.accepts_integers = true}) {}

  absl::Status Apply(const BlockUpdate& update) const override {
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
    return absl::OkStatus();
  }

 private:
  bool ReplacesValue() const override { return true; }
};

}  // namespace

std::shared_ptr<const Rule> MakeAdd(OptionReader& options) {
  return std::make_shared<Add>(options.rule_name(), options.Flag(kMeanOption));
}

std::shared_ptr<const Rule> MakeAssign(OptionReader& options) {
  return std::make_shared<Assign>(options.rule_name(), options.Flag(kMeanOption));
}

// Every rule takes the option "mean". These two have no sum to divide, and ignore it.

std::shared_ptr<const Rule> MakeMin(OptionReader& options) {
  options.Flag(kMeanOption);
  return std::make_shared<Extreme<false>>(options.rule_name());
}

std::shared_ptr<const Rule> MakeMax(OptionReader& options) {
  options.Flag(kMeanOption);
  return std::make_shared<Extreme<true>>(options.rule_name());
}

}  // namespace kvstore
