#include <algorithm>

#include "scenarios.h"

namespace survivor {
namespace {

using kvstore::DType;
using kvstore::NDArray;

// The elements of "tally".
enum Tally : std::uint8_t { kRounds, kContributors, kTallySize };

// Three blocks.
constexpr std::int64_t kSize = 300'000;

}  // namespace

// Every worker pushes ones.
kvstore::Updater MakeTally() {
  return {.update =
              [](kvstore::UpdateArgs& args) {
                Expect(args.gradient.Read<double>()[0] == args.contributors, "contributors",
                       args.step);
                const std::span<double> tally = args.weight.Write<double>();
                tally[kRounds] += 1;
                tally[kContributors] = args.contributors;
              },
          .whole_tensor = true};
}

void Elastic(const Script& script, const kvstore::Registry& registry) {
  const auto kv = kvstore::KVStore::Create("dist_sync", registry);
  const std::vector<kvstore::Key> keys = {"tally", "w"};
  const NDArray tally = NDArray::Zeros({kTallySize}, DType::kFloat64);
  const NDArray weight = NDArray::Zeros({kSize});
  const std::vector<NDArray> ones = {tally + 1, weight + 1};
  // So each round adds 1, whoever takes part.
  kv->SetOptimizer("add", {{"mean", true}});
  kv->SetOptimizer("tally", "tally", {});
  kv->Init(keys, {tally, weight});
  const auto element = [&](Tally which) {
    return static_cast<std::int64_t>(tally.Read<double>()[which]);
  };

  kv->Pull(keys, {tally, weight});
  const auto oldest = static_cast<std::int64_t>(std::ranges::min(weight.Read<float>()));
  Say((kv->restarted() ? "restarted at " : "starts at ") + std::to_string(oldest));

  // Each block takes a newcomer into its own next round, so they may be a round apart.
  kv->PushPull(keys, ones, {tally, weight});
  std::int64_t contributors = 0;
  while (!script.SaysStop()) {
    const std::int64_t round = element(kRounds) + 1;
    const NDArray expected = weight + 1;
    kv->PushPull(keys, ones, {tally, weight});
    Expect(element(kRounds) == round, "the round", round);
    Expect(std::ranges::equal(weight.Read<float>(), expected.Read<float>()), "w", round);
    if (contributors != element(kContributors)) {
      contributors = element(kContributors);
      Say(std::to_string(contributors) + " contribute");
    }
    SayStep(round);
  }
  kv->Close();
}

}  // namespace survivor
