// Fits y = 2x + 3. Each worker knows one point, so only together can they find the line.
#include <kvstore/kvstore.h>

#include <cstdio>
#include <vector>

int main() {
  if (kvstore::RunServiceRole()) return 0;
  auto kv = kvstore::KVStore::Create("dist_sync");
  kv->SetOptimizer("sgd", {{"lr", 0.3}});

  const auto x = static_cast<float>(kv->rank());
  const float y = 2 * x + 3;
  const auto line = kvstore::NDArray::Zeros({2});
  kv->Init("line", line);
  for (int step = 0; step < 150; ++step) {
    const float error = line.Read<float>()[0] * x + line.Read<float>()[1] - y;
    kv->PushPull("line", kvstore::NDArray::FromVector<float>({error * x, error}), line);
  }
  std::printf("y = %.3fx + %.3f\n", line.Read<float>()[0], line.Read<float>()[1]);

  // An Error must keep its type on its way out of the shared library.
  try {
    kv->Pull("no such key", line);
    return 1;
  } catch (const kvstore::Error&) {
    kv->Close();
  }
}
