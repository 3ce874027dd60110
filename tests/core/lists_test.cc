// A list of keys is one transfer, and still does what a call for each key would.

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

class Lists : public testing::TestWithParam<std::string> {
 protected:
  static Cluster OneWorker() {
    return Cluster(
        {.type = GetParam(), .workers = 1, .variables = {{"KVSTORE_WORKER_THREADS", 3}}});
  }
  static NDArray Full(double value) { return NDArray::Full({kManyBlocks}, value); }
};
INSTANTIATE_TEST_SUITE_P(All, Lists, testing::Values("local", "dist_sync"));

TEST_P(Lists, KeysThatShareAnArrayTakeTurnsInTheListsOrder) {
  OneWorker().Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    kv.Init({"a", "b", "c"}, {Full(1), Full(10), Full(100)});
    const NDArray shared = Full(0);
    kv.Pull({"c", "b", "a"}, {shared, shared, shared});
    EXPECT_TRUE(SameBits(shared, Full(1)));
    // Each key's gradient is the result of the key before.
    const NDArray last = Full(0);
    kv.PushPull({"a", "b", "c"}, {shared, shared, shared}, {shared, shared, last});
    EXPECT_TRUE(SameBits(shared, Full(12)));
    EXPECT_TRUE(SameBits(last, Full(112)));
  });
}

TEST_P(Lists, AKeyMayComeTwice) {
  OneWorker().Run([](KVStore& kv) {
    kv.SetOptimizer("add");
    kv.Init({"a", "b"}, {Full(0), Full(0)});
    const std::vector outs = {Full(0), Full(0), Full(0)};
    kv.PushPull({"a", "b", "a"}, {Full(1), Full(2), Full(4)}, outs).Wait();
    EXPECT_TRUE(std::ranges::equal(outs, std::vector{Full(1), Full(2), Full(5)}, SameBits));
  });
}

TEST_P(Lists, TablesThatShareAnOutputTakeTurnsToo) {
  OneWorker().Run([](KVStore& kv) {
    const NDArray ids = AllIds(30'000);
    for (const int table : {1, 2}) {
      kv.InitTable(table, {.dim = 8});
      kv.PushRows(table, ids, NDArray::Full({30'000, 8}, table));
    }
    const NDArray out = NDArray::Zeros({30'000, 8});
    kv.PullRows({2, 1}, {ids, ids}, {out, out});
    EXPECT_TRUE(SameBits(out, NDArray::Full({30'000, 8}, 1)));
  });
}

TEST(ListInAJob, AKeyWhoseArrayIsInUseHoldsUpNoOther) {
  Cluster().Run([](KVStore& kv) {
    const std::vector<Key> keys = {"first", "before", "blocked", "after"};
    const NDArray one = NDArray::Full({4}, 1);
    for (const Key& key : keys) kv.Init(key, one);
    if (kv.rank() == 1) {
      kv.Push({"before", "after"}, {one, one}).Wait();
      kv.Push({"first", "blocked"}, {one, one}).Wait();
      return;
    }
    const NDArray result = NDArray::Zeros({4});
    kv.PushPull("first", one, result);
    kv.Push({"before", "blocked", "after"}, {one, result, one}).Wait();
    EXPECT_TRUE(SameBits(Pulled(kv, "blocked", {4}), one * 3));
  });
}

TEST(ListInAJob, AKeysArraysAreFreeWhenThatKeyEnds) {
  Cluster({.variables = {{"KVSTORE_SERVER_THREADS", 3}}}).Run([](KVStore& kv) {
    const auto ones = [] { return NDArray::Full({kManyBlocks}, 1); };
    kv.Init({"early", "late", "between"}, {ones(), ones(), ones()});
    if (kv.rank() == 1) {
      for (const char* key : {"early", "between", "late"}) kv.Push(key, ones()).Wait();
      return;
    }
    const std::vector arrays = {ones(), ones()};
    kv.PushPull({"early", "late"}, arrays, arrays);
    EXPECT_TRUE(SameBits(arrays[0], ones() * 2));
    kv.Push("between", arrays[0]).Wait();
    EXPECT_TRUE(SameBits(arrays[1], ones() * 2));
  });
}

TEST(ListInAJob, ATableWhoseOutputIsInUseWaitsForNoOther) {
  Cluster().Run([](KVStore& kv) {
    const NDArray ids = AllIds(2);
    const NDArray ones = NDArray::Full({2, 4}, 1);
    kv.Init("dense", ones);
    for (const char* table : {"slow", "quick"}) kv.InitTable(table, {.dim = 4});
    if (kv.rank() == 1) {
      kv.Push("dense", ones).Wait();
      for (const char* table : {"quick", "slow"}) kv.PushRows(table, ids, ones).Wait();
      return;
    }
    const std::vector outs = {NDArray::Zeros({2, 4}), NDArray::Zeros({2, 4})};
    kv.PushRows("slow", ids, ones);
    kv.PushPull("dense", ones, outs[1]);
    kv.PullRows({"slow", "quick"}, {ids, ids}, outs);
    kv.PushRows("quick", ids, ones).Wait();
    EXPECT_TRUE(SameBits(outs[0], ones * 2));
  });
}

TEST(ListInAJob, ManyKeysAreMadeInAnyOrderAndNoneIfOneIsRefused) {
  Cluster({.variables = {{"KVSTORE_SERVER_THREADS", 3}}}).Run([](KVStore& kv) {
    std::vector<Key> keys;
    std::vector<NDArray> values;
    for (int i = 0; i < 2500; ++i) {
      const int key = kv.rank() == 0 ? i : 2499 - i;
      keys.emplace_back(key);
      values.push_back(NDArray::Full({1}, kv.rank() == 0 ? key : -1));
    }
    kv.Init(keys, values);
    kv.Pull(keys, values);
    for (int i = 0; i < 2500; ++i) ASSERT_EQ(Sum(values[i]), std::stoi(keys[i].name()));

    // Only the servers know that the last one has another shape.
    if (kv.rank() == 0) return kv.Init({"free", "taken"}, {values[0], NDArray::Zeros({2})});
    EXPECT_THROW(kv.Init({"free", "taken"}, {values[0], values[0]}), Error);
    EXPECT_THROW(kv.Pull("free", values[0]), Error);
  });
}

TEST(ListInAJob, AFailureReachesEveryArrayOfAList) {
  const Cluster job;
  job.Try([](KVStore& kv) {
    const std::vector arrays = {NDArray::Zeros({4}), NDArray::Zeros({4})};
    kv.Init({"a", "b"}, arrays);
    kv.Barrier();
    if (kv.rank() == 1) {
      kv.Push("a", arrays[0]).Wait();
      return kv.Abort("on purpose");
    }
    kv.PushPull({"b", "a"}, arrays, arrays);
    EXPECT_THAT([&] { arrays[0].Wait(); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("on purpose")));
  });
}

}  // namespace
}  // namespace kvstore
