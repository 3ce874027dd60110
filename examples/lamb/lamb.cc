#include "lamb.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "kvstore/ops.h"

namespace {

using kvstore::NDArray;

void Update(kvstore::UpdateArgs& args) {
  const kvstore::Options& options = args.hyperparameters;
  const double beta1 = options.List("betas")[0];
  const double beta2 = options.List("betas")[1];

  // The store keeps these two between steps.
  NDArray& average = args.state[0];
  NDArray& square_average = args.state[1];
  average *= beta1;
  average += (1 - beta1) * args.gradient;
  square_average *= beta2;
  square_average += (1 - beta2) * args.gradient * args.gradient;

  NDArray direction = average / (1 - std::pow(beta1, args.step));
  direction /= Sqrt(square_average / (1 - std::pow(beta2, args.step))) + options.Number("eps");
  direction += options.Number("weight_decay") * args.weight;

  // These norms are why LAMB needs whole tensors.
  const double weight_norm = Norm(args.weight);
  const double direction_norm = Norm(direction);
  const double trust = weight_norm > 0 && direction_norm > 0 ? weight_norm / direction_norm : 1;
  args.weight -= options.Number("lr") * trust * direction;
}

void Check(const kvstore::Options& options) {
  for (const std::string name : {"lr", "eps", "weight_decay"}) {
    if (options.Number(name) < 0) throw std::invalid_argument("'" + name + "' must be 0 or more");
  }
  const std::vector<double>& betas = options.List("betas");
  if (betas.size() != 2 || std::ranges::any_of(betas, [](double b) { return b < 0 || b >= 1; })) {
    throw std::invalid_argument("'betas' must be two numbers, each in [0, 1)");
  }
}

}  // namespace

kvstore::Updater MakeLamb() {
  return {
      .update = Update,
      .defaults = {{"lr", 1e-3}, {"betas", {0.9, 0.999}}, {"eps", 1e-6}, {"weight_decay", 0.01}},
      .check = Check,
      .num_states = 2,
      .whole_tensor = true,
      .deterministic = true,
  };
}
