// The worker of the whole-job tests: `scenario NAME`. It checks its own results.

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <thread>

#include "kvstore/kvstore.h"

namespace {

using kvstore::DType;
using kvstore::KVStore;
using kvstore::NDArray;

constexpr std::int64_t kSize = 300'000;

void Expect(bool condition) {
  if (!condition) throw std::runtime_error("wrong result");
}

void Say(const char* word) { std::cout << word << '\n' << std::flush; }

// Returns the weights.
NDArray Train(KVStore& kv, int steps, const std::function<void(int)>& after_step = [](int) {}) {
  const NDArray ones = NDArray::Full({kSize}, 1);
  NDArray weight = NDArray::Zeros({kSize});
  kv.SetOptimizer("add", {{"mean", true}});
  kv.Init("w", weight);
  for (int step = 1; step <= steps; ++step) {
    kv.PushPull("w", ones, weight);
    Expect(Sum(weight) == 1. * step * kSize);
    after_step(step);
  }
  return weight;
}

// Trains until the test ends the job, or for about a minute.
void TrainOn(KVStore& kv) {
  Train(kv, 6000, [](int step) {
    if (step == 1) Say("training");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  });
}

void Uneven(KVStore& kv) {
  const NDArray weight = Train(kv, kv.rank() == 2 ? 13 : 10);
  if (kv.rank() == 0) return;
  kv.Join();
  kv.Pull("w", weight);
  Expect(Sum(weight) == 13. * kSize);
}

// Worker 0 alone calls Barrier before the last step. The others stop there until they are woken.
void LoneBarrier(KVStore& kv) {
  Train(kv, 4, [&](int step) {
    if (step != 3) return;
    Say("step 3");
    kv.rank() == 0 ? kv.Barrier() : void(std::raise(SIGSTOP));
  });
}

// Worker 1 ends as told, with a push on its way.
std::function<void(KVStore&)> Ending(const std::function<void()>& end) {
  return [end](KVStore& kv) {
    const NDArray weight = Train(kv, 2);
    kv.Push("w", weight);
    if (kv.rank() == 1) end();
    kv.Barrier();
  };
}

template <typename T>
void Huge(KVStore& kv, std::int64_t size, bool unsplit, const std::function<T(std::int64_t)>& at,
          const std::function<bool(T, T)>& equal) {
  NDArray array = NDArray::Zeros({size}, kvstore::DTypeOf<T>());
  kv.Init("huge", array, {.unsplit = unsplit});
  const std::span<T> elements = array.Write<T>();
  for (std::int64_t i = 0; i < size; ++i) elements[i] = at(i);
  kv.Push("huge", array);
  array.Fill(0);
  kv.Pull("huge", array).Wait();
  for (std::int64_t i = 0; i < size; ++i) Expect(equal(elements[i], at(i)));
}

// 5 GiB, and more than 2^31 elements.
void HugeSplit(KVStore& kv) {
  using kvstore::BFloat16;
  Huge<BFloat16>(
      kv, std::int64_t{5} << 29, false,
      [](std::int64_t i) { return BFloat16{static_cast<std::uint16_t>(i % 32003)}; },
      [](BFloat16 a, BFloat16 b) { return a.bits == b.bits; });
}

// One message of more than 4 GiB.
void HugeUnsplit(KVStore& kv) {
  Huge<std::int64_t>(
      kv, (std::int64_t{1} << 29) + 1000, true, [](std::int64_t i) { return i; }, std::equal_to());
}

// Five million calls a worker, most never waited for, with a new learning rate every thousand.
void ManySmallCalls(KVStore& kv) {
  const NDArray one = NDArray::Full({1}, 1, DType::kFloat64);
  const NDArray out = NDArray::Empty({100}, DType::kFloat64);
  kv.SetOptimizer("sgd");
  for (int key = 0; key < 100; ++key) kv.Init(key, one * 0);
  double expected = 0;
  for (int step = 1; step <= 50'000; ++step) {
    const int lr = 1 + step / 10;
    kv.SetLearningRate(lr);
    expected -= 1. * lr * kv.num_workers();
    for (int key = 0; key < 100; ++key) kv.PushPull(key, one, out.Slice(key, key + 1));
    if (step % 10'000 == 0) Say("measure");
  }
  Expect(Sum(out) == 100 * expected);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::function<void(KVStore&)>> scenarios = {
      {"short", [](KVStore& kv) { Train(kv, 3); }},
      {"train_on", TrainOn},
      {"uneven", Uneven},
      {"lone_barrier", LoneBarrier},
      {"exit_3", Ending([] { std::_Exit(3); })},
      {"exit_0", Ending([] { std::_Exit(0); })},
      {"killed", Ending([] { std::raise(SIGKILL); })},
      {"throws", Ending([] { throw std::runtime_error("bad batch"); })},
      {"huge_split", HugeSplit},
      {"huge_unsplit", HugeUnsplit},
      {"many_small_calls", ManySmallCalls},
  };
  try {
    if (kvstore::RunServiceRole()) return 0;
    const auto kv = KVStore::Create("dist_sync");
    scenarios.at(argc > 1 ? argv[1] : "")(*kv);
    // Odd ranks leave it to the destructor.
    if (kv->rank() % 2 == 0) kv->Close();
    Say("done");
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string("error: ") + error.what() + "\n";
    return 1;
  }
}
