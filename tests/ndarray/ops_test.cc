#include "kvstore/ops.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "gtest/gtest.h"
#include "ndarray/helpers.h"

namespace kvstore {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::IsNan;
using testing::Pointwise;

auto Near(const std::vector<double>& values) { return Pointwise(DoubleNear(1e-6), values); }

class EveryType : public testing::TestWithParam<DType> {
 protected:
  static NDArray Array(Shape shape, const std::vector<double>& values) {
    return Make(std::move(shape), values, GetParam());
  }
  static std::vector<double> Result(const NDArray& array) {
    EXPECT_EQ(array.dtype(), GetParam());
    return Values(array);
  }
};
INSTANTIATE_TEST_SUITE_P(Ops, EveryType,
                         testing::Values(DType::kFloat32, DType::kFloat64, DType::kFloat16,
                                         DType::kBFloat16, DType::kInt32, DType::kInt64),
                         [](const auto& test) { return std::string(NameOf(test.param)); });

TEST_P(EveryType, ArrayWithArray) {
  const NDArray a = Array({3}, {6, -8, 3});
  const NDArray b = Array({3}, {2, 4, 3});
  EXPECT_THAT(Result(a + b), ElementsAre(8, -4, 6));
  EXPECT_THAT(Result(a - b), ElementsAre(4, -12, 0));
  EXPECT_THAT(Result(a * b), ElementsAre(12, -32, 9));
  EXPECT_THAT(Result(a / b), ElementsAre(3, -2, 1));
  EXPECT_THAT(Result(Maximum(a, b)), ElementsAre(6, 4, 3));
  EXPECT_THAT(Result(Minimum(a, b)), ElementsAre(2, -8, 3));
  EXPECT_THAT(Result(Greater(a, b)), ElementsAre(1, 0, 0));
  EXPECT_THAT(Result(-a), ElementsAre(-6, 8, -3));
  EXPECT_THAT(Result(Abs(a)), ElementsAre(6, 8, 3));
}

TEST_P(EveryType, ArrayWithNumber) {
  const NDArray a = Array({2}, {6, -4});
  EXPECT_THAT(Result(a + 2), ElementsAre(8, -2));
  EXPECT_THAT(Result(2 + a), ElementsAre(8, -2));
  EXPECT_THAT(Result(a - 2), ElementsAre(4, -6));
  EXPECT_THAT(Result(2 - a), ElementsAre(-4, 6));
  EXPECT_THAT(Result(a * 2), ElementsAre(12, -8));
  EXPECT_THAT(Result(2 * a), ElementsAre(12, -8));
  EXPECT_THAT(Result(a / 2), ElementsAre(3, -2));
  EXPECT_THAT(Result(12 / a), ElementsAre(2, -3));
  EXPECT_THAT(Result(Maximum(a, 0)), ElementsAre(6, 0));
  EXPECT_THAT(Result(Minimum(a, 0)), ElementsAre(0, -4));
  EXPECT_THAT(Result(Greater(a, 0)), ElementsAre(1, 0));
}

TEST_P(EveryType, InPlaceFormsWriteThroughToOtherHandles) {
  const NDArray whole = Array({3}, {1, 2, 3});
  NDArray a = whole.Slice(1, 3);
  const NDArray b = Array({2}, {2, 4});
  (a += b) *= b;
  EXPECT_THAT(Result(whole), ElementsAre(1, 8, 28));
  (a -= b) /= b;
  EXPECT_THAT(Result(whole), ElementsAre(1, 3, 6));
  (((a += 1) *= 6) -= 2) /= 2;
  EXPECT_THAT(Result(whole), ElementsAre(1, 11, 20));
}

TEST_P(EveryType, Reductions) {
  const NDArray a = Array({2, 3, 2}, {1, 2, 4, 3, 5, 5, 0, -1, 2, 7, -3, 1});
  EXPECT_EQ(Sum(a), 26);
  EXPECT_EQ(Norm(a), 12);
  EXPECT_THAT(Result(Sum(a, 0)), ElementsAre(1, 1, 6, 10, 2, 6));
  EXPECT_THAT(Result(Sum(a, 1)), ElementsAre(10, 10, -1, 7));
  EXPECT_THAT(Result(Sum(a, -1)), ElementsAre(3, 7, 10, -1, 9, -2));
  EXPECT_THAT(Sum(a, 1).shape(), ElementsAre(2, 2));
  EXPECT_THAT(ArgMax(a).ToVector<std::int64_t>(), ElementsAre(1, 0, 0, 0, 1, 1));
  EXPECT_THAT(ArgMax(a).shape(), ElementsAre(2, 3));
}

TEST_P(EveryType, Indexing) {
  const NDArray indices = Make({3}, {2, 0, 2}, DType::kInt32);
  const NDArray rows = Take(Array({3, 2}, {1, 2, 3, 4, 5, 6}), indices);
  EXPECT_THAT(Result(rows), ElementsAre(5, 6, 1, 2, 5, 6));
  EXPECT_THAT(rows.shape(), ElementsAre(3, 2));
  EXPECT_THAT(Result(OneHot(indices, 3, GetParam())), ElementsAre(0, 0, 1, 1, 0, 0, 0, 0, 1));
}

TEST(Elementwise, RightSideRepeatsAtAnyWidth) {
  for (const std::int64_t width : {1, 3, 64, 65, 1500}) {
    std::vector<double> counting(41 * width);
    std::iota(counting.begin(), counting.end(), 0);
    const NDArray matrix = Make({41, width}, counting);
    std::vector<double> expected;
    for (int row = 0; row < 41; ++row) {
      expected.insert(expected.end(), width, static_cast<double>(row * width));
    }
    EXPECT_EQ(Values(matrix - matrix.Slice(0, 1).Reshape({width})), expected) << width;
    EXPECT_EQ(Values(1 - (1 - matrix)), counting) << width;
  }
}

TEST(Elementwise, AnOverlappingOperandCountsWithItsOldValues) {
  NDArray ones = NDArray::Full({100}, 1);
  NDArray tail = ones.Slice(1, 100);
  tail += ones.Slice(0, 99);
  EXPECT_THAT(Values(tail), Each(2));

  NDArray matrix = NDArray::Full({2, 100}, 3);
  matrix *= matrix.Slice(0, 1).Reshape({100});
  matrix += matrix;
  EXPECT_THAT(Values(matrix), Each(18));
}

TEST(Elementwise, RefusesMismatches) {
  NDArray a = NDArray::Zeros({2, 3});
  EXPECT_REFUSED(a + NDArray::Zeros({2}), "cannot combine float32[2, 3] with float32[2]");
  EXPECT_REFUSED(NDArray::Zeros({3}) * a, "operator*");
  EXPECT_REFUSED(a -= NDArray::Zeros({2, 3}, DType::kFloat16), "two types");
  EXPECT_REFUSED(Sqrt(NDArray::Zeros({1}, DType::kInt32)), "Sqrt needs floating-point");
}

TEST(Elementwise, IntegersWrapAndTruncate) {
  constexpr std::int64_t kMin = std::numeric_limits<std::int64_t>::min();
  const NDArray lowest = NDArray::FromVector<std::int64_t>({kMin});
  for (const NDArray& same : {lowest / -1, -lowest, Abs(lowest), lowest - 1 + 1, lowest * 3}) {
    EXPECT_THAT(same.ToVector<std::int64_t>(), ElementsAre(kMin));
  }
  EXPECT_THAT(Values(Make({2}, {7, -7}, DType::kInt32) / 2), ElementsAre(3, -3));
  EXPECT_EQ(Sum(Make({2}, {2147483647, 1}, DType::kInt32), 0).Item(), -2147483648.0);
}

TEST(Elementwise, IntegersRefuseWhatTheyCannotHold) {
  NDArray a = Make({2}, {4, 6}, DType::kInt32);
  EXPECT_REFUSED(a /= Make({2}, {2, 0}, DType::kInt32), "division by zero");
  EXPECT_REFUSED(a *= 0.5, "with 0.5");
  EXPECT_REFUSED(a += 0x1p31, "does not hold");
  EXPECT_REFUSED(a += std::nan(""), "does not hold");
  EXPECT_THAT(Values(a), ElementsAre(4, 6));
}

TEST(Elementwise, NumbersAreNotRoundedToAHalfType) {
  EXPECT_EQ((Make({}, {0.25}, DType::kFloat16) * 131072).Item(), 32768);
}

TEST(Elementwise, Functions) {
  EXPECT_THAT(Values(Sqrt(Make({3}, {0, 6.25, -1}, DType::kFloat16))),
              ElementsAre(0, 2.5, IsNan()));
  EXPECT_THAT(Values(Exp(Make({2}, {0, 1}))), Near({1, 2.7182818}));
  EXPECT_THAT(Values(Log(Make({2}, {1, 2}, DType::kFloat64))), Near({0, 0.6931472}));
}

TEST(Ops, NanIsNotHidden) {
  const NDArray a = Make({3}, {1, std::nan(""), 5});
  const NDArray b = Make({3}, {std::nan(""), 1, 5});
  EXPECT_THAT(Values(Maximum(a, b)), ElementsAre(IsNan(), IsNan(), 5));
  EXPECT_THAT(Values(Minimum(a, b)), ElementsAre(IsNan(), IsNan(), 5));
  EXPECT_EQ(ArgMax(a).Item(), 1);
}

TEST(Ops, EmptyArrays) {
  const NDArray no_rows = NDArray::Zeros({0, 2});
  const NDArray no_columns = NDArray::Zeros({2, 0});
  EXPECT_THAT(Exp(no_rows + NDArray::Zeros({2})).shape(), ElementsAre(0, 2));
  EXPECT_EQ(Norm(no_rows), 0);
  EXPECT_THAT(Values(Sum(no_rows, 0)), ElementsAre(0, 0));
  EXPECT_THAT(Sum(no_columns, 0).shape(), ElementsAre(0));
  EXPECT_THAT(Softmax(no_columns).shape(), ElementsAre(2, 0));
  EXPECT_THAT(Take(no_rows, ArgMax(no_rows)).shape(), ElementsAre(0, 2));
  EXPECT_THAT(Values(MatMul(no_columns, no_rows)), ElementsAre(0, 0, 0, 0));
  EXPECT_REFUSED(ArgMax(no_columns), "is empty");
}

TEST(Sum, AccumulatesInDouble) {
  // In float32, adding 1 to 2^24 changes nothing.
  NDArray a = NDArray::Full({1001}, 1);
  a.Slice(0, 1).Fill(0x1p24);
  EXPECT_EQ(Sum(a), 0x1p24 + 1000);
  EXPECT_EQ(Sum(a, 0).Item(), 0x1p24 + 1000);
  EXPECT_EQ(Norm(NDArray::Full({1024}, 0x1p100)), 0x1p105);
  EXPECT_REFUSED(Sum(a, 1), "has no axis 1");
  EXPECT_REFUSED(Sum(a, -2), "has no axis -2");
}

TEST(Softmax, NormalisesRowsWithoutOverflow) {
  EXPECT_THAT(Values(Softmax(Make({3, 2}, {0, std::log(3), 1000, 1000, -1000, 1000}))),
              Near({0.25, 0.75, 0.5, 0.5, 0, 1}));
}

TEST(Indexing, RefusesBadIndices) {
  const NDArray a = NDArray::Zeros({3, 2});
  EXPECT_REFUSED(Take(a, Make({1}, {3}, DType::kInt64)), "index 3 is out of range");
  EXPECT_REFUSED(Take(a, Make({1}, {0})), "integer indices");
  EXPECT_REFUSED(OneHot(Make({1}, {-1}, DType::kInt64), 3), "index -1 is out of range");
  EXPECT_REFUSED(OneHot(Make({1}, {0}, DType::kInt64), 0), "0 classes");
}

TEST(MatMul, TransposesEitherFactor) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16}) {
    const NDArray a = Make({2, 3}, {1, 2, 3, 4, 5, 6}, dtype);
    const NDArray a_transposed = Make({3, 2}, {1, 4, 2, 5, 3, 6}, dtype);
    const NDArray b = Make({3, 4}, {1, 0, 0, 1, 0, 1, 0, 1, 0, 0, 2, 1}, dtype);
    const NDArray b_transposed = Make({4, 3}, {1, 0, 0, 0, 1, 0, 0, 0, 2, 1, 1, 1}, dtype);
    const NDArray out = NDArray::Full({2, 4}, std::nan(""), dtype);
    MatMulInto(out, a_transposed, b_transposed, {.transpose_a = true, .transpose_b = true});
    for (const NDArray& product : {MatMul(a, b), MatMul(a_transposed, b, {.transpose_a = true}),
                                   MatMul(a, b_transposed, {.transpose_b = true}), out}) {
      EXPECT_EQ(product.dtype(), dtype);
      EXPECT_THAT(product.shape(), ElementsAre(2, 4));
      EXPECT_THAT(Values(product), ElementsAre(1, 2, 6, 6, 4, 5, 12, 15));
    }
  }
}

TEST(MatMul, OutputMayBeAFactor) {
  const NDArray a = NDArray::Full({200, 200}, 1);
  MatMulInto(a, a, a);
  EXPECT_THAT(Values(a), Each(200));
}

TEST(MatMul, RefusesMismatches) {
  const NDArray a = NDArray::Zeros({2, 3});
  EXPECT_REFUSED(MatMul(a, a), "3 columns meet 2 rows");
  EXPECT_REFUSED(MatMul(a, NDArray::Zeros({3})), "needs matrices");
  EXPECT_REFUSED(MatMul(a.AsType(DType::kInt32), a.AsType(DType::kInt32)), "floating-point");
  EXPECT_REFUSED(MatMul(NDArray::Zeros({1LL << 31, 0}), NDArray::Zeros({0, 0})), "too large");
  EXPECT_REFUSED(MatMulInto(a, a, a, {.transpose_b = true}), "the product is float32[2, 2]");
  EXPECT_REFUSED(SetMatMulThreads(0), "at least 1");
}

TEST(RandomUniform, GivesTheSameBitsEverywhere) {
  // From SplitMix64, stepped with Python's integers.
  EXPECT_THAT(Values(RandomUniform({3}, 0, 1, 42, DType::kFloat64)),
              ElementsAre(0x1.5f87eae99441cp-2, 0x1.e957a287fd648p-1, 0x1.f2059ce304a40p-2));
}

TEST(RandomUniform, FillsItsRangeEvenly) {
  const NDArray a = RandomUniform({10000}, -1, 3, 1);
  EXPECT_EQ(Sum(Greater(Abs(a - 1), 2)), 0);
  for (const int quarter : {1, 2, 3})
    EXPECT_NEAR(Sum(Greater(a, 3 - quarter)), 2500 * quarter, 200);
  EXPECT_NE(Values(a), Values(RandomUniform({10000}, -1, 3, 2)));
  EXPECT_REFUSED(RandomUniform({1}, 1, 0, 1), "low <= high");
  EXPECT_REFUSED(RandomUniform({1}, 0, 1, 1, DType::kInt32), "floating-point");
}

}  // namespace
}  // namespace kvstore
