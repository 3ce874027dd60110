#include <sys/mman.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "gtest/gtest.h"
#include "ndarray/access.h"
#include "ndarray/element.h"
#include "ndarray/for_each.h"
#include "ndarray/helpers.h"

namespace kvstore {
namespace {

using testing::ElementsAre;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::int64_t kInt64Max = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t kInt64Min = std::numeric_limits<std::int64_t>::min();

TEST(DType, HasASizeAndAName) {
  EXPECT_EQ(SizeOf(DType::kBFloat16), 2);
  EXPECT_EQ(SizeOf(DType::kInt64), 8);
  EXPECT_EQ(Describe(DType::kBFloat16, {128, 64}), "bfloat16[128, 64]");
  EXPECT_EQ(Describe(DType::kInt32, {}), "int32[]");
  EXPECT_EQ(NameOf(static_cast<DType>(6)), "unknown");
  EXPECT_REFUSED(NDArray::Empty({1}, static_cast<DType>(6)), "6 is not an element type");
}

TEST(ForEach, VisitsEachIndexOnce) {
  for (const int n : {0, 1, 7, 8, 33, 1025}) {
    std::vector<int> visits(n + 1);
    ForEach(n, [counts = visits.data()](std::int64_t i) { ++counts[i]; });
    std::vector<int> expected(n + 1, 1);
    expected.back() = 0;
    EXPECT_EQ(visits, expected);
  }
}

template <typename T>
class Half : public testing::Test {
 protected:
  static constexpr int kFractionBits = std::is_same_v<T, Float16> ? 10 : 7;
  static constexpr int kBias = std::is_same_v<T, Float16> ? 15 : 127;
  static constexpr int kInfinityBits = 0x7fff >> kFractionBits << kFractionBits;

  // By the format's definition. The pattern of infinity gives the next power of two.
  static double ValueOf(int magnitude) {
    const int exponent = magnitude >> kFractionBits;
    const int fraction = magnitude % (1 << kFractionBits);
    return std::ldexp(exponent == 0 ? fraction : fraction + (1 << kFractionBits),
                      std::max(exponent, 1) - kBias - kFractionBits);
  }

  static NDArray AllPatterns() {
    std::vector<T> patterns;
    patterns.reserve(0x10000);
    for (int bits = 0; bits <= 0xffff; ++bits)
      patterns.push_back({static_cast<std::uint16_t>(bits)});
    return NDArray::FromVector(patterns);
  }

  template <typename From>
  static std::vector<int> BitsOf(const std::vector<From>& values) {
    std::vector<int> bits;
    for (const T value : NDArray::FromVector(values).AsType(DTypeOf<T>()).template ToVector<T>()) {
      bits.push_back(value.bits);
    }
    return bits;
  }

  // Tries each midpoint between neighbours, and the closest From on either side of it.
  template <typename From>
  static void ExpectRoundsToNearestEven() {
    std::vector<From> values;
    std::vector<int> expected;
    for (int below = 0; below < kInfinityBits; ++below) {
      const auto middle = static_cast<From>((ValueOf(below) + ValueOf(below + 1)) / 2);
      values.insert(values.end(), {std::nextafter(middle, From{0}), middle, -middle,
                                   std::nextafter(middle, static_cast<From>(kInfinity))});
      const int even = below + below % 2;
      expected.insert(expected.end(), {below, even, even | 0x8000, below + 1});
    }
    EXPECT_EQ(BitsOf(values), expected);
  }
};
using HalfTypes = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(Half, HalfTypes);

TYPED_TEST(Half, EveryPatternWidensToItsValue) {
  const std::vector<double> values = Values(this->AllPatterns());
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const int magnitude = bits & 0x7fff;
    ASSERT_EQ(std::signbit(values[bits]), bits != magnitude) << bits;
    ASSERT_EQ(std::isnan(values[bits]), magnitude > this->kInfinityBits) << bits;
    if (magnitude > this->kInfinityBits) continue;
    ASSERT_EQ(std::abs(values[bits]),
              magnitude == this->kInfinityBits ? kInfinity : this->ValueOf(magnitude));
  }
}

TYPED_TEST(Half, EveryPatternSurvivesARoundTrip) {
  std::vector<int> expected(0x10000);
  std::iota(expected.begin(), expected.end(), 0);
  const NDArray wide = this->AllPatterns().AsType(DType::kFloat32);
  EXPECT_EQ(this->BitsOf(wide.ToVector<float>()), expected);
}

TYPED_TEST(Half, FloatsRoundToNearestEven) { this->template ExpectRoundsToNearestEven<float>(); }

TYPED_TEST(Half, DoublesAreRoundedOnlyOnce) { this->template ExpectRoundsToNearestEven<double>(); }

TYPED_TEST(Half, ExtremesKeepTheirKind) {
  EXPECT_THAT(this->BitsOf(std::vector{1e300, -kInfinity, 1e-300, -1e-300}),
              ElementsAre(this->kInfinityBits, this->kInfinityBits | 0x8000, 0, 0x8000));
  for (const std::uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(Widen(Narrow<TypeParam>(std::bit_cast<float>(nan))))) << nan;
  }
}

TEST(AsType, LargeIntegersAreRoundedOnlyOnce) {
  // bfloat16 steps by 2^53 here, so 2^52 is half a step.
  constexpr std::int64_t kTie = (std::int64_t{1} << 60) + (std::int64_t{1} << 52);
  const NDArray integers =
      NDArray::FromVector<std::int64_t>({kTie, kTie + 1, -kTie - 1, kInt64Max});
  EXPECT_THAT(Values(integers.AsType(DType::kBFloat16)),
              ElementsAre(0x1p60, 0x1.02p60, -0x1.02p60, 0x1p63));
}

TEST(AsType, TruncatesAndSaturatesToIntegers) {
  const NDArray floats = Make({6}, {1.9, -1.9, 0x1p31, -1e30, kInfinity, std::nan("")});
  EXPECT_THAT(floats.AsType(DType::kInt32).ToVector<std::int32_t>(),
              ElementsAre(1, -1, 2147483647, -2147483648, 2147483647, 0));
  const NDArray wide = floats.AsType(DType::kInt64);
  EXPECT_THAT(wide.ToVector<std::int64_t>(),
              ElementsAre(1, -1, 2147483648, kInt64Min, kInt64Max, 0));
  EXPECT_EQ(Values(wide.AsType(DType::kInt32)), Values(floats.AsType(DType::kInt32)));
}

TEST(NDArray, ScalarsAndEmptyArrays) {
  EXPECT_EQ(NDArray::Full({}, 2.5, DType::kFloat16).Item(), 2.5);
  EXPECT_THAT(NDArray().Copy().shape(), ElementsAre(0));
  EXPECT_EQ(NDArray::Zeros({3, 0}).Slice(1, 3).nbytes(), 0);
  EXPECT_TRUE(NDArray::FromVector<float>({}).Read<float>().empty());
  EXPECT_REFUSED(NDArray().Item(), "exactly one element");
}

TEST(NDArray, RefusesImpossibleShapes) {
  EXPECT_REFUSED(NDArray::Empty({2, -3}), "float32[2, -3] has a negative extent");
  EXPECT_REFUSED(NDArray::Empty({1LL << 31, 1LL << 31}), "overflows");
  EXPECT_REFUSED(NDArray::Empty({0, kInt64Max, 2}), "overflows");
}

TEST(NDArray, ViewsShareElementsAndCopiesDoNot) {
  const NDArray whole = Make({3, 2}, {0, 1, 2, 3, 4, 5});
  const NDArray copy = whole.Copy();
  NDArray view = whole.Slice(1, 3).Reshape({-1}).Slice(1, 3);
  view.Fill(9);
  EXPECT_THAT(Values(whole), ElementsAre(0, 1, 2, 9, 9, 5));
  EXPECT_THAT(Values(copy), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(whole.Reshape({2, -1, 1}).shape(), ElementsAre(2, 3, 1));
}

TEST(NDArray, RefusesImpossibleViews) {
  const NDArray array = NDArray::Zeros({3, 2});
  EXPECT_REFUSED(array.Slice(-1, 2), "0 <= begin <= end <= 3");
  EXPECT_REFUSED(array.Slice(2, 1), "cannot slice [2, 1)");
  EXPECT_REFUSED(array.Slice(0, 4), "cannot slice [0, 4)");
  EXPECT_REFUSED(NDArray::Zeros({}).Slice(0, 1), "needs an axis");
  EXPECT_REFUSED(array.Reshape({5}), "product is 6");
  EXPECT_REFUSED(array.Reshape({4, -1}), "product divides 6");
  EXPECT_REFUSED(array.Reshape({-1, -1}), "one extent at most");
  EXPECT_REFUSED(array.Reshape({-2, -3}), "negative");
  EXPECT_REFUSED(NDArray().Reshape({0, -1}), "could be anything");
  EXPECT_REFUSED(array.Read<double>(), "cannot access float32[3, 2] as float64");
}

TEST(NDArray, CopyFromAllowsOverlapButNoMismatch) {
  NDArray array = Make({4}, {1, 2, 3, 4});
  array.Slice(1, 4).CopyFrom(array.Slice(0, 3));
  EXPECT_THAT(Values(array), ElementsAre(1, 1, 2, 3));
  EXPECT_REFUSED(array.CopyFrom(NDArray::Zeros({2, 2})), "cannot copy float32[2, 2]");
  EXPECT_REFUSED(array.CopyFrom(NDArray::Zeros({4}, DType::kInt32)), "two types");
}

TEST(NDArray, WrapUsesTheCallersMemoryAndKeepsItsOwner) {
  auto memory = std::make_shared<std::array<float, 4>>();
  const std::weak_ptr<void> owner = memory;
  NDArray view = NDArray::Wrap(memory->data(), {4}, DType::kFloat32, memory).Slice(2, 4);
  view.Fill(7);
  EXPECT_THAT(*memory, ElementsAre(0, 0, 7, 7));

  Buffer bytes = ArrayAccess::Bytes(view);
  memory.reset();
  view = {};
  EXPECT_FALSE(owner.expired());
  bytes = {};
  EXPECT_TRUE(owner.expired());
}

TEST(NDArray, WrapRefusesBadPointers) {
  alignas(8) std::array<char, 16> memory{};
  EXPECT_REFUSED(NDArray::Wrap(&memory[4], {1}, DType::kFloat64), "multiple of 8");
  EXPECT_REFUSED(NDArray::Wrap(nullptr, {1}, DType::kFloat32), "null pointer");
}

TEST(NDArray, UseAfterAMoveIsAnError) {
  NDArray source = NDArray::Zeros({2});
  const NDArray target = std::move(source);
  // NOLINTNEXTLINE(bugprone-use-after-move)
  EXPECT_REFUSED(source.Read<float>(), "moved from");
}

TEST(NDArray, IndexesBeyond32Bits) {
  constexpr std::int64_t kCount = (std::int64_t{1} << 32) + 2;
  void* memory = mmap(nullptr, kCount * sizeof(float), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "cannot reserve 16 GiB of addresses";
  const NDArray array = NDArray::Wrap(memory, {kCount / 2, 2}, DType::kFloat32);
  array.Slice(kCount / 2 - 1, kCount / 2).Fill(5);
  EXPECT_EQ(array.size(), kCount);
  EXPECT_EQ(static_cast<float*>(memory)[kCount - 1], 5);
  munmap(memory, kCount * sizeof(float));
}

}  // namespace
}  // namespace kvstore
