#include "updater/built_in.h"
#include "updater/optimizer.h"

namespace kvstore {
namespace {

struct AdagradOptions {
  double lr, lr_decay, weight_decay, initial_accumulator_value, eps;
  SumOptions sum;
};

// Row-wise Adagrad keeps one accumulator for each row, which sums the mean of the row's squares.
template <typename T>
void StepByRows(const BlockUpdate& update, SumOptions sum, const AdagradStep<T>& step) {
  const std::int64_t width = update.count / std::ssize(update.ids);
  const auto divisor = static_cast<T>((sum.mean ? update.contributors : 1) * (sum.negate ? -1 : 1));
  const auto* gradient = reinterpret_cast<const T*>(update.gradients[0]);
  auto* weight = reinterpret_cast<T*>(update.weight);
  const auto direction = [&](std::int64_t i) {
    return WithDecay(gradient[i] / divisor, weight[i], step.weight_decay);
  };
  for (T& square_sum : std::span(reinterpret_cast<T*>(update.state[0]), update.ids.size())) {
    T squares = 0;
    for (std::int64_t i = 0; i < width; ++i) squares += direction(i) * direction(i);
    square_sum += squares / static_cast<T>(width);
    const T rate = step.lr / (std::sqrt(square_sum) + step.eps);
    for (std::int64_t i = 0; i < width; ++i) weight[i] -= rate * direction(i);
    gradient += width;
    weight += width;
  }
}

class Adagrad final : public Rule {
 public:
  Adagrad(const std::string& name, const AdagradOptions& options, bool row_wise)
      : Rule(name, {.has_learning_rate = true, .num_states = 1, .row_wise = row_wise}),
        options_(options) {}

  absl::Status Apply(const BlockUpdate& update) const override {
    const double lr = options_.lr / (1 + static_cast<double>(update.step - 1) * options_.lr_decay);
    VisitPrecision(update, [&]<typename T>(T) {
      const AdagradStep<T> step = {
          .lr = static_cast<T>(lr),
          .weight_decay = static_cast<T>(options_.weight_decay),
          .eps = static_cast<T>(options_.eps),
      };
      traits().row_wise ? StepByRows(update, options_.sum, step)
                        : RunStep<T>(update, options_.sum, step);
    });
    return absl::OkStatus();
  }

  double InitialState() const override { return options_.initial_accumulator_value; }

 private:
  AdagradOptions options_;
};

std::shared_ptr<const Rule> Make(OptionReader& options, bool row_wise) {
  const AdagradOptions adagrad = {
      .lr = options.Number("lr", 1e-2),
      .lr_decay = options.Number("lr_decay", 0),
      .weight_decay = options.Number("weight_decay", 0),
      .initial_accumulator_value = options.Number("initial_accumulator_value", 0),
      .eps = options.Number("eps", 1e-10),
      .sum = ReadMeanAndMaximize(options),
  };
  return std::make_shared<Adagrad>(options.rule_name(), adagrad, row_wise);
}

}  // namespace

std::shared_ptr<const Rule> MakeAdagrad(OptionReader& options) {
  return Make(options, /*row_wise=*/false);
}

std::shared_ptr<const Rule> MakeRowWiseAdagrad(OptionReader& options) {
  return Make(options, /*row_wise=*/true);
}

}  // namespace kvstore
