// Uses the public library only, as the example does.

#include "lamb.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "kvstore/kvstore.h"
#include "updater/reference.h"

namespace kvstore {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

enum class Linkage { kLinkedIn, kPlugin };

class Lamb : public testing::TestWithParam<Linkage> {
 protected:
  static std::unique_ptr<KVStore> MakeStore() {
    return KVStore::Create("local", GetParam() == Linkage::kPlugin
                                        ? Registry().LoadPlugin(LAMB_PLUGIN)
                                        : Registry().AddUpdater("lamb", MakeLamb()));
  }
};

TEST_P(Lamb, MatchesTheReferenceValues) {
  Reference reference = LoadReference();
  std::erase_if(reference.cases, [](const auto& run) { return run.optimizer != "lamb"; });
  ASSERT_FALSE(reference.cases.empty());
  for (const Reference::Case& run : reference.cases) {
    const auto kv = MakeStore();
    const NDArray weight = NDArray::FromVector(reference.weight).Reshape({2, 2});
    kv->SetOptimizer("lamb", run.parts.front());
    kv->Init("w", weight);
    for (const std::vector<double>& gradient : reference.gradients) {
      kv->PushPull("w", NDArray::FromVector(gradient).Reshape({2, 2}), weight);
    }
    EXPECT_THAT(weight.ToVector<double>(),
                testing::Pointwise(testing::DoubleNear(1e-12), run.final_weight));
  }
}

TEST_P(Lamb, MovesAWeightOfZeros) {
  const auto kv = MakeStore();
  const NDArray weight = NDArray::Zeros({});
  kv->SetOptimizer("lamb", {{"lr", 0.5}});
  kv->Init("w", weight);
  kv->PushPull("w", NDArray::Full({}, 3), weight);
  EXPECT_NEAR(weight.Item(), -0.5, 1e-5);
}

TEST_P(Lamb, RefusesBadHyperparameters) {
  const auto kv = MakeStore();
  const auto setting = [&](const Options& options) {
    return [&kv, options] { kv->SetOptimizer("lamb", options); };
  };
  EXPECT_THAT(setting({{"lr", -1}}), ThrowsMessage<Error>(HasSubstr("'lr' must be")));
  EXPECT_THAT(setting({{"betas", {0.9, 1.0}}}), ThrowsMessage<Error>(HasSubstr("'betas' must be")));
}

INSTANTIATE_TEST_SUITE_P(BothWays, Lamb, testing::Values(Linkage::kLinkedIn, Linkage::kPlugin));

}  // namespace
}  // namespace kvstore
