// Allgather, ReduceScatter and the mean.

#include <numeric>
#include <stdexcept>

#include "ndarray/helpers.h"
#include "support/cluster.h"

namespace kvstore {
namespace {

using Lengths = std::vector<std::int64_t>;

std::int64_t TotalOf(const Lengths& lengths) { return std::reduce(lengths.begin(), lengths.end()); }

NDArray PartOf(const NDArray& whole, const Lengths& lengths, int rank) {
  const std::int64_t begin = std::reduce(lengths.begin(), lengths.begin() + rank);
  return whole.Slice(begin, begin + lengths[rank]);
}

// Equal and unequal parts, empty ones, and some that span blocks.
std::vector<Lengths> DivisionsFor(const KVStore& kv) {
  if (kv.num_workers() == 1) return {{0}, {5}};
  return {{0, 0, 0}, {1, 1, 1}, {3, 0, 8}, {1, 2, 0}, {1024, 1024, 1024}, {70'001, 7, 100'000}};
}

class ArrayCollectives : public testing::TestWithParam<const char*> {
 protected:
  static ClusterOptions OptionsFor(const std::string& name) {
    if (name == "local") return {.type = name, .workers = 1};
    if (name != "wait") return {.type = name, .workers = 3};
    return {.workers = 3,
            .van = "tcp",
            .variables = {{"KVSTORE_ON_WORKER_DEATH", "wait"},
                          {"KVSTORE_WORKER_THREADS", 2},
                          {"KVSTORE_SERVER_THREADS", 2}}};
  }

  Cluster cluster_{OptionsFor(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(All, ArrayCollectives,
                         testing::Values("local", "dist_sync", "dist_async", "dist_ssp", "wait"),
                         [](const auto& info) { return info.param; });

TEST_P(ArrayCollectives, AllgatherCopiesEveryBitPattern) {
  cluster_.Run([](KVStore& kv) {
    // Neither of these has a say in a collective call.
    kv.SetOptimizer("sgd", {{"lr", 5}});
    kv.SetCompression("float16");
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
      for (const Lengths& lengths : DivisionsFor(kv)) {
        // The large array has every 16-bit word: -0.0 and signalling NaNs among them.
        const Shape shape = {TotalOf(lengths), 3};
        std::vector<std::uint16_t> sent(shape[0] * 3 * SizeOf(dtype) / 2 + 1);
        std::iota(sent.begin(), sent.end(), 0x7C00);
        std::vector<std::uint16_t> received(sent.size(), sent.back());
        kv.Allgather(PartOf(NDArray::Wrap(sent.data(), shape, dtype), lengths, kv.rank()),
                     NDArray::Wrap(received.data(), shape, dtype), lengths);
        EXPECT_TRUE(received == sent) << shape[0];
      }
    }
  });
}

TEST_P(ArrayCollectives, ReduceScatterGivesAPartOfAllreduce) {
  cluster_.Run([](KVStore& kv) {
    for (const auto& [op, dtype] : {std::pair(ReduceOp::kSum, DType::kFloat32),
                                    {ReduceOp::kMean, DType::kBFloat16},
                                    {ReduceOp::kMin, DType::kFloat64},
                                    {ReduceOp::kMax, DType::kInt32}}) {
      for (const Lengths& lengths : DivisionsFor(kv)) {
        const NDArray whole = (Noise({TotalOf(lengths), 2}, kv.rank()) * 100).AsType(dtype);
        const NDArray part = NDArray::Empty({lengths[kv.rank()], 2}, dtype);
        kv.ReduceScatter(whole, part, op, lengths);
        kv.Allreduce(whole, op);
        EXPECT_TRUE(SameBits(part, PartOf(whole, lengths, kv.rank()))) << TotalOf(lengths);
      }
    }
  });
}

TEST_P(ArrayCollectives, MeanDividesTheSumInRankOrder) {
  cluster_.Run([](KVStore& kv) {
    const NDArray array = Noise({1000}, kv.rank());
    kv.Allreduce(array, ReduceOp::kMean);
    NDArray sum = Noise({1000}, 0);
    for (int rank = 1; rank < kv.num_workers(); ++rank) sum += Noise({1000}, rank);
    EXPECT_TRUE(SameBits(array, sum / kv.num_workers()));
  });
}

TEST_P(ArrayCollectives, WorkInPlaceAndOnPartsWithoutAnAxis) {
  cluster_.Run([](KVStore& kv) {
    const NDArray whole = NDArray::Full({kv.num_workers()}, kv.rank() + 1);
    const NDArray own = whole.Slice(kv.rank(), kv.rank() + 1).Reshape({});
    kv.Allgather(own, whole);
    for (int rank = 0; rank < kv.num_workers(); ++rank) EXPECT_EQ(Values(whole)[rank], rank + 1);
    kv.ReduceScatter(whole, own);
    EXPECT_EQ(own.Item(), (kv.rank() + 1) * kv.num_workers());
    EXPECT_EQ(kv.Resume({}).collective_calls, 2);
  });
}

TEST_P(ArrayCollectives, BadArgumentsAreRefusedAtOnce) {
  cluster_.Run([](KVStore& kv) {
    const int workers = kv.num_workers();
    const NDArray part = NDArray::Zeros({2});
    const NDArray whole = NDArray::Zeros({2 * workers});
    EXPECT_REFUSED(kv.Allreduce(Ids({1}), ReduceOp::kMean), "a mean needs floating-point");
    EXPECT_REFUSED(kv.Allgather(part, NDArray::Zeros({})), "needs an axis");
    EXPECT_REFUSED(kv.Allgather(Ids({1, 2}), whole), "is float32[2], but it got int64[2]");
    EXPECT_REFUSED(kv.ReduceScatter(whole, part.Slice(0, 1)), "but it got float32[1]");
    EXPECT_REFUSED(kv.Allgather(part, whole, {2, 2}), "got 2 lengths");
    EXPECT_REFUSED(kv.Allgather(part, whole, Lengths(workers, 3)), "add up to its first extent");
    if (workers > 1) {
      EXPECT_REFUSED(kv.Allgather(part, whole, {-1, 5, 2}), "lengths of 0 or more");
      EXPECT_REFUSED(kv.ReduceScatter(part, part), "cannot divide float32[2] equally among 3");
    }
    EXPECT_EQ(kv.Resume({}).collective_calls, 0);
  });
}

TEST(Parts, DifferentLengthsFailOnEveryWorkerAndTheJobGoesOn) {
  Cluster().Run([](KVStore& kv) {
    const NDArray one = Make({1}, {kv.rank() + 1.});
    const NDArray whole = NDArray::Zeros({3});
    EXPECT_ERROR(kv.Allgather(one, whole, kv.rank() == 0 ? Lengths{1, 2} : Lengths{2, 1}),
                 kFailedPrecondition,
                 "worker 0 called Allgather(float32[3], lengths 1 2), but worker 1 called "
                 "Allgather(float32[3], lengths 2 1)");
    kv.Allgather(one, whole.Slice(0, 2), kv.rank() == 0 ? Lengths{1, 1} : Lengths{});
    EXPECT_THAT(Values(whole), testing::ElementsAre(1, 2, 0));
  });
}

TEST(Parts, WorkerThatHasClosedOrDiedGivesZerosAndDoesNotCountInAMean) {
  for (const bool dies : {false, true}) {
    const std::vector<std::string> outcomes =
        Cluster(
            {.workers = 3, .variables = {{"KVSTORE_ON_WORKER_DEATH", dies ? "shrink" : "fail"}}})
            .Try([&](KVStore& kv) {
              if (kv.rank() == 1 && dies) throw std::runtime_error("died");
              if (kv.rank() == 1) return;
              const NDArray part = Make({1}, {kv.rank() + 1.});
              const NDArray whole = NDArray::Full({3}, 9);
              kv.Allgather(part, whole);
              EXPECT_THAT(Values(whole), testing::ElementsAre(1, 0, 3));
              kv.ReduceScatter(whole * part.Item(), part, ReduceOp::kMean);
              EXPECT_EQ(part.Item(), 2 * (kv.rank() + 1));
              kv.Allreduce(part, ReduceOp::kMean);
              EXPECT_EQ(part.Item(), 4);
            });
    EXPECT_THAT(outcomes, testing::ElementsAre("", dies ? "died" : "", "", "", "", ""));
  }
}

TEST(Parts, InputsThatAwaitPullsOfDifferentKeysDoNotDeadlock) {
  Cluster().Run([](KVStore& kv) {
    const NDArray part = Make({1}, {0});
    const NDArray whole = NDArray::Empty({2});
    kv.Init({0, 1}, {part, part});
    kv.PushPull(kv.rank(), Make({1}, {kv.rank() + 5.}), part);
    kv.Allgather(part, whole);
    EXPECT_THAT(Values(whole), testing::ElementsAre(5, 6));
  });
}

}  // namespace
}  // namespace kvstore
