#include "scenarios.h"

namespace survivor {
namespace {

using kvstore::DType;
using kvstore::NDArray;

// Two blocks.
constexpr std::int64_t kStripedSize = 66'000;
constexpr int kCounters = 8;
// Pushes in flight, of each key.
constexpr int kBurst = 4;

}  // namespace

// All workers add to the counters. In "striped" each has elements of its own, and so knows their
// values at any time.
void Count(const Script& script, const kvstore::Registry& registry) {
  const auto kv = kvstore::KVStore::Create("dist_async", registry);
  const int workers = kv->num_workers();
  const NDArray one = NDArray::Full({1}, 1, DType::kInt64);
  NDArray stripes = NDArray::Zeros({kStripedSize}, DType::kInt64);
  const std::span<std::int64_t> elements = stripes.Write<std::int64_t>();
  for (std::int64_t i = kv->rank(); i < kStripedSize; i += workers) elements[i] = 1;

  std::vector<kvstore::Key> keys = {"striped"};
  std::vector<NDArray> gradients = {stripes};
  std::vector<NDArray> values = {stripes * 0};
  for (int i = 0; i < kCounters; ++i) {
    keys.emplace_back("counter." + std::to_string(i));
    gradients.push_back(one);
    values.push_back(one * 0);
  }
  kv->SetOptimizer("add");
  kv->Init(keys, values);

  std::int64_t step = kv->Resume(keys).steps;
  Say((kv->restarted() ? "restarted at " : "starts at ") + std::to_string(step));
  do {
    while (++step % kBurst != 0) kv->Push(keys, gradients);
    kv->PushPull(keys, gradients, values).Wait();
    const auto striped = values[0].Read<std::int64_t>();
    bool exact = true;
    for (std::int64_t i = kv->rank(); i < kStripedSize; i += workers) exact &= striped[i] == step;
    Expect(exact, "striped", step);
    SayStep(step);
  } while (!script.SaysStop() || step < script.Number("steps", 0));

  const NDArray total = one * static_cast<double>(step);
  kv->Allreduce(total);
  kv->Pull(keys, values);
  for (int i = 1; i <= kCounters; ++i)
    Expect(values[i].Item() == total.Item(), keys[i].name(), step);
  Say("counted " + std::to_string(total.Read<std::int64_t>()[0]) + " of which " +
      std::to_string(step));
  kv->Close();
}

}  // namespace survivor
