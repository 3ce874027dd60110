// For tests that limit its address space: `limited NAME`. It checks its own results.

#include <chrono>
#include <cstdlib>
#include <future>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "kvstore/kvstore.h"

namespace {

using kvstore::NDArray;

void Expect(bool condition) {
  if (!condition) throw std::runtime_error("wrong result");
}

void MultiplyOften() {
  const NDArray ones = NDArray::Full({256, 256}, 1);
  for (int i = 0; i < 20; ++i) Expect(Sum(MatMul(ones, ones)) == 256 * 256 * 256);
}

// Each of these threads would take a buffer of OpenBLAS's.
void Multiply() {
  kvstore::SetMatMulThreads(4);
  MultiplyOften();
  std::future<void> other = std::async(std::launch::async, MultiplyOften);
  MultiplyOften();
  other.get();
}

void Train() {
  constexpr std::int64_t kSize = 1 << 20;
  const auto kv = kvstore::KVStore::Create("local", {}, {{"KVSTORE_WORKER_THREADS", 16}});
  const NDArray weight = NDArray::Zeros({kSize});
  kv->SetOptimizer("add");
  kv->Init("w", weight);
  for (int step = 1; step <= 3; ++step) {
    kv->PushPull("w", NDArray::Full({kSize}, 1), weight);
    Expect(Sum(weight) == 1. * step * kSize);
  }
  Expect(Sum(NDArray::Full({3 * kSize}, 1)) == 3 * kSize);
}

// One gradient is lent to the server, and the other goes through the ring.
void Work() {
  constexpr std::int64_t kSize = 300'000;
  const auto kv = kvstore::KVStore::Create("dist_sync");
  const NDArray weight = NDArray::Zeros({kSize});
  NDArray lent = kv->Allocate({kSize});
  lent.Fill(1);
  kv->SetOptimizer("add", {{"mean", true}});
  kv->Init("w", weight);
  for (int step = 1; step <= 4; ++step) {
    kv->PushPull("w", step % 2 == 0 ? lent : NDArray::Full({kSize}, 1), weight);
    Expect(Sum(weight) == 1. * step * kSize);
  }
  std::cout << "trained\n" << std::flush;
  if (std::getenv("STAYS") != nullptr) std::this_thread::sleep_for(std::chrono::minutes(1));
  kv->Close();
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> tasks = {{"multiply", Multiply},
                                                   {"train", Train},
                                                   {"work", Work},
                                                   {"outgrow", [] { NDArray::Zeros({1 << 28}); }}};
  try {
    tasks.at(argc > 1 ? argv[1] : "")();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string("error: ") + error.what() + "\n";
    return 1;
  }
}
