// The vector code for the half types gives the bits of the scalar code in element.h.

#include "ndarray/float16_vectors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "gtest/gtest.h"
#include "ndarray/convert.h"

namespace kvstore {
namespace {

template <typename Half>
std::vector<Half> EveryHalf() {
  std::vector<Half> halves;
  halves.reserve(1 << 16);
  for (int bits = 0; bits <= 0xffff; ++bits) halves.push_back({static_cast<std::uint16_t>(bits)});
  return halves;
}

// Every pattern of a float's high 20 bits, with low bits on and beside each tie.
std::vector<float> FloatSweep() {
  std::vector<float> floats;
  for (std::uint32_t high = 0; high < 1U << 20; ++high) {
    for (const std::uint32_t low : {0x000, 0x001, 0xfff}) {
      floats.push_back(std::bit_cast<float>(high << 12 | low));
    }
  }
  return floats;
}

// `convert` returns how many leading elements it has done. It may stop only near a NaN or the end.
template <typename To, typename From, typename Function>
void ExpectScalarBits(const std::vector<From>& inputs, const Function& convert) {
  using Bits = std::conditional_t<kIsHalf<To>, std::uint16_t, std::uint32_t>;
  constexpr std::int64_t kMostLanes = 16;
  const std::int64_t count = std::ssize(inputs);
  std::vector<To> outputs(count);
  for (std::int64_t i = 0; i < count;) {
    // Runs of this odd length start at every alignment.
    const std::int64_t end = std::min(count, i + 1001);
    for (const std::int64_t stop = i + convert(&inputs[i], &outputs[i], end - i); i < stop; ++i) {
      const To expected = Narrow<To>(Widen(inputs[i]));
      ASSERT_EQ(std::bit_cast<Bits>(outputs[i]), std::bit_cast<Bits>(expected)) << "input " << i;
    }
    ASSERT_TRUE(end - i < kMostLanes || std::any_of(
                                            &inputs[i], &inputs[i] + kMostLanes,
                                            [](From value) { return std::isnan(Widen(value)); }))
        << "it stopped at input " << i;
    // The caller would convert what is left. Here only one element is skipped.
    if (i < end) ++i;
  }
}

template <typename To, typename From>
std::int64_t ConvertAll(const From* source, To* target, std::int64_t count) {
  Convert(DTypeOf<From>(), reinterpret_cast<const std::byte*>(source), DTypeOf<To>(),
          reinterpret_cast<std::byte*>(target), count);
  return count;
}

TEST(HalfVectors, EachInstructionSetGivesTheScalarBits) {
  if (SupportedFloat16Vectors().empty()) GTEST_SKIP() << "This CPU has none.";
  for (const Float16Vectors& set : SupportedFloat16Vectors()) {
    ExpectScalarBits<float>(EveryHalf<Float16>(), set.widen);
    ExpectScalarBits<Float16>(FloatSweep(), set.narrow);
  }
}

TEST(HalfVectors, ConvertGivesTheScalarBits) {
  ExpectScalarBits<float>(EveryHalf<Float16>(), ConvertAll<float, Float16>);
  ExpectScalarBits<float>(EveryHalf<BFloat16>(), ConvertAll<float, BFloat16>);
  const std::vector<float> floats = FloatSweep();
  ExpectScalarBits<Float16>(floats, ConvertAll<Float16, float>);
  ExpectScalarBits<BFloat16>(floats, ConvertAll<BFloat16, float>);
}

}  // namespace
}  // namespace kvstore
