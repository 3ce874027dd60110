#include <algorithm>
#include <cmath>
#include <vector>

#include "base/option_text.h"
#include "updater/built_in.h"
#include "updater/optimizer.h"

namespace kvstore {
namespace {

// Replaces std::pow, whose last bit depends on the C library and on the CPU.
double Power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

struct Betas {
  double first, second;
};

struct AdamOptions {
  double lr;
  Betas betas;
  double eps, weight_decay;
  bool amsgrad, decouples_decay;
  SumOptions sum;
};

class Adam final : public Rule {
 public:
  Adam(const std::string& name, const AdamOptions& options)
      : Rule(name, OptimizerTraits(options.amsgrad ? 3 : 2)), options_(options) {}

  absl::Status Apply(const BlockUpdate& update) const override {
    return options_.amsgrad ? Run<true>(update) : Run<false>(update);
  }

 private:
  template <bool kAmsGrad>
  absl::Status Run(const BlockUpdate& update) const {
    const Betas betas = options_.betas;
    const double decoupled_decay = options_.decouples_decay ? options_.weight_decay : 0;
    VisitPrecision(update, [&]<typename T>(T) {
      const AdamStep<T, kAmsGrad> step = {
          .beta1 = static_cast<T>(betas.first),
          .one_minus_beta1 = static_cast<T>(1 - betas.first),
          .beta2 = static_cast<T>(betas.second),
          .one_minus_beta2 = static_cast<T>(1 - betas.second),
          .eps = static_cast<T>(options_.eps),
          .weight_decay = static_cast<T>(options_.weight_decay - decoupled_decay),
          .shrink = static_cast<T>(1 - options_.lr * decoupled_decay),
          .step_size = static_cast<T>(options_.lr / (1 - Power(betas.first, update.step))),
          .root_scale = static_cast<T>(1 / std::sqrt(1 - Power(betas.second, update.step))),
      };
      RunStep<T>(update, options_.sum, step);
    });
    return absl::OkStatus();
  }

  AdamOptions options_;
};

Betas ReadBetas(OptionReader& options) {
  const OptionValue value = options.Value("betas", {0.9, 0.999});
  const auto& betas = std::get<std::vector<double>>(value.variant());
  if (betas.size() == 2 && std::ranges::all_of(betas, [](double b) { return b >= 0 && b < 1; })) {
    return {betas[0], betas[1]};
  }
  options.Refuse("'betas' is " + ToText(value) + ". Give two numbers, each in [0, 1).");
  return {};
}

std::shared_ptr<const Rule> MakeAdamOrAdamW(OptionReader& options, bool decouples_decay) {
  const AdamOptions adam = {
      .lr = options.Number("lr", 1e-3),
      .betas = ReadBetas(options),
      .eps = options.Number("eps", 1e-8),
      .weight_decay = options.Number("weight_decay", decouples_decay ? 1e-2 : 0),
      .amsgrad = options.Flag("amsgrad"),
      .decouples_decay = decouples_decay,
      .sum = ReadMeanAndMaximize(options),
  };
  return std::make_shared<Adam>(options.rule_name(), adam);
}

}  // namespace

std::shared_ptr<const Rule> MakeAdam(OptionReader& options) {
  return MakeAdamOrAdamW(options, /*decouples_decay=*/false);
}

std::shared_ptr<const Rule> MakeAdamW(OptionReader& options) {
  return MakeAdamOrAdamW(options, /*decouples_decay=*/true);
}

}  // namespace kvstore
