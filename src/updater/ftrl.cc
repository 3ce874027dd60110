#include <cmath>

#include "updater/built_in.h"
#include "updater/optimizer.h"

namespace kvstore {
namespace {

template <typename T>
struct FtrlStep {
  T* weight;
  T* linear_sum;
  T* square_sum;
  T inverse_lr, l1, beta, weight_decay;

  KV_HOST_DEVICE void operator()(std::int64_t i, T g) const {
    const T old_n = square_sum[i];
    const T n = old_n + g * g;
    const T root = std::sqrt(n);
    const T z = linear_sum[i] + (g - (root - std::sqrt(old_n)) * weight[i] * inverse_lr);
    square_sum[i] = n;
    linear_sum[i] = z;
    const T shrunk = (std::copysign(l1, z) - z) / ((beta + root) * inverse_lr + weight_decay);
    // This way round, a NaN shows in the weight and does not pass for sparsity.
    weight[i] = std::abs(z) <= l1 ? 0 : shrunk;
  }
};

struct FtrlOptions {
  double lr, l1, beta, weight_decay;
  SumOptions sum;
};

class Ftrl final : public Rule {
 public:
  Ftrl(const std::string& name, const FtrlOptions& options)
      : Rule(name, OptimizerTraits(2)), options_(options) {}

  absl::Status Apply(const BlockUpdate& update) const override {
    // The formula divides by the rate, and a schedule may start or end at 0.
    if (options_.lr == 0) return absl::OkStatus();
    VisitWeight(update, [&]<typename T>(T* weight) {
      const FtrlStep<T> step = {
          .weight = weight,
          .linear_sum = StateOf<T>(update, 0),
          .square_sum = StateOf<T>(update, 1),
          .inverse_lr = static_cast<T>(1 / options_.lr),
          .l1 = static_cast<T>(options_.l1),
          .beta = static_cast<T>(options_.beta),
          .weight_decay = static_cast<T>(options_.weight_decay),
      };
      ForEachGradient<T>(update, options_.sum, step);
    });
    return absl::OkStatus();
  }

 private:
  FtrlOptions options_;
};

}  // namespace

std::shared_ptr<const Rule> MakeFtrl(OptionReader& options) {
  const FtrlOptions ftrl = {
      .lr = options.Number("lr", 0.1),
      .l1 = options.Number("l1", 0.01),
      .beta = options.Number("beta", 1),
      .weight_decay = options.Number("weight_decay", 0),
      .sum = {.mean = options.Flag(kMeanOption)},
  };
  return std::make_shared<Ftrl>(options.rule_name(), ftrl);
}

}  // namespace kvstore
