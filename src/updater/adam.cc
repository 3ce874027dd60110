#include <algorithm>
#include <cmath>
#include <vector>

#include "base/option_text.h"
#include "updater/built_in.h"
#include "updater/optimizer.h"

namespace kvstore {
namespace {

template <typename T, bool kAmsGrad>
struct AdamStep {
  T* weight;
  T* average;
  T* square_average;
  T* max_square_average;
  T beta1, one_minus_beta1, beta2, one_minus_beta2, eps;
  // Adam's decay goes through the gradient, and AdamW's shrinks the weight.
  T weight_decay, shrink;
  // These hold the two bias corrections.
  T step_size, root_scale;

  KV_HOST_DEVICE void operator()(std::int64_t i, T gradient) const {
    const T w = weight[i];
    const T g = WithDecay(gradient, w, weight_decay);
    const T m = beta1 * average[i] + one_minus_beta1 * g;
    T v = beta2 * square_average[i] + one_minus_beta2 * g * g;
    average[i] = m;
    square_average[i] = v;
    if constexpr (kAmsGrad) {
      const T largest = max_square_average[i];
      v = v < largest ? largest : v;
      max_square_average[i] = v;
    }
    weight[i] = shrink * w - step_size * m / (std::sqrt(v) * root_scale + eps);
  }
};

// std::pow's last bit depends on the C library and on the CPU.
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
    VisitWeight(update, [&]<typename T>(T* weight) {
      const AdamStep<T, kAmsGrad> step = {
          .weight = weight,
          .average = StateOf<T>(update, 0),
          .square_average = StateOf<T>(update, 1),
          .max_square_average = StateOf<T>(update, 2),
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
      ForEachGradient<T>(update, options_.sum, step);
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

std::shared_ptr<const Rule> Make(OptionReader& options, bool decouples_decay) {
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
  return Make(options, /*decouples_decay=*/false);
}

std::shared_ptr<const Rule> MakeAdamW(OptionReader& options) {
  return Make(options, /*decouples_decay=*/true);
}

}  // namespace kvstore
