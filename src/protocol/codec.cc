#include "protocol/codec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_format.h"
#include "base/option_text.h"
#include "ndarray/convert.h"
#include "ndarray/for_each.h"

namespace kvstore {
namespace {

constexpr std::array kNames = {"none", "float16", "bfloat16", "2bit"};

// A 2-bit payload is the threshold, and then four codes to a byte, high bits first, padded to four
// bytes. MXNet leaves kNotFinite unused, and would send zeros for ever after a NaN.
enum TwoBitCode : std::uint8_t { kZero = 0, kNotFinite = 1, kMinus = 2, kPlus = 3 };
constexpr std::size_t kCodesInAByte = 4;
constexpr std::size_t kCodesInATile = 4096;

struct Quantize {
  const float* values;
  float* residual;
  std::uint8_t* codes;
  float threshold;

  void operator()(std::int64_t i) const {
    const float sum = residual[i] + values[i];
    const int plus = sum >= threshold;
    const int minus = sum <= -threshold;
    const int finite = std::abs(sum) <= std::numeric_limits<float>::max();
    residual[i] = sum - threshold * static_cast<float>(plus - minus);
    codes[i] = static_cast<std::uint8_t>(finite * (plus * kPlus + minus * kMinus) +
                                         (1 - finite) * kNotFinite);
  }
};

struct PackCodes {
  const std::uint8_t* codes;
  std::byte* bytes;

  void operator()(std::int64_t i) const {
    const std::uint8_t* four = codes + i * kCodesInAByte;
    bytes[i] = static_cast<std::byte>(four[0] << 6 | four[1] << 4 | four[2] << 2 | four[3]);
  }
};

void CompressToTwoBits(float threshold, std::span<const float> values, float* residual,
                       std::byte* encoded) {
  std::memcpy(encoded, &threshold, sizeof(float));
  std::array<std::uint8_t, kCodesInATile> codes;
  for (std::size_t begin = 0; begin < values.size(); begin += codes.size()) {
    const auto size = static_cast<std::int64_t>(std::min(codes.size(), values.size() - begin));
    ForEach(size, Quantize{&values[begin], residual + begin, codes.data(), threshold});
    std::fill(codes.begin() + size, codes.end(), kZero);
    ForEach(static_cast<std::int64_t>(EncodedBytes(Codec::kTwoBit, size) - sizeof(float)),
            PackCodes{codes.data(), encoded + sizeof(float) + begin / kCodesInAByte});
  }
}

void DecompressTwoBits(const std::byte* encoded, std::span<float> values) {
  float threshold = 0;
  std::memcpy(&threshold, encoded, sizeof(float));
  const std::array levels = {0.0F, std::numeric_limits<float>::quiet_NaN(), -threshold, threshold};
  std::array<std::array<float, 2>, 16> pairs;
  for (std::size_t bits = 0; bits < pairs.size(); ++bits)
    pairs[bits] = {levels[bits >> 2], levels[bits & 3]};
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(encoded + sizeof(float));
  std::size_t i = 0;
  for (; i + kCodesInAByte <= values.size(); i += kCodesInAByte, ++bytes) {
    std::memcpy(&values[i], &pairs[*bytes >> 4], sizeof(pairs[0]));
    std::memcpy(&values[i + 2], &pairs[*bytes & 15], sizeof(pairs[0]));
  }
  for (int shift = 6; i < values.size(); ++i, shift -= 2) values[i] = levels[*bytes >> shift & 3];
}

}  // namespace

const char* NameOf(Codec codec) { return kNames.at(static_cast<std::size_t>(codec)); }

DType HalfTypeOf(Codec codec) {
  return codec == Codec::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

absl::StatusOr<Compression> Compression::Parse(const std::string& codec, const Options& options) {
  const auto known = std::ranges::find(kNames, codec);
  if (known == kNames.end()) {
    return absl::NotFoundError(
        absl::StrFormat("there is no codec '%s'. Use none, float16, bfloat16 or 2bit.", codec));
  }
  Compression compression = {static_cast<Codec>(known - kNames.begin()), 0.5F};
  for (const auto& [name, value] : options) {
    if (compression.codec != Codec::kTwoBit || name != "threshold") {
      return absl::InvalidArgumentError(absl::StrFormat(
          "codec '%s' has no option '%s'. Only 2bit has one, 'threshold'.", codec, name));
    }
    const double* number = std::get_if<double>(&value.variant());
    if (number == nullptr || std::isnan(*number) || *number < std::numeric_limits<float>::min() ||
        *number > std::numeric_limits<float>::max()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "2bit's 'threshold' is %s. Give a float32 above 0, near the size of a large gradient.",
          ToText(value)));
    }
    compression.threshold = static_cast<float>(*number);
  }
  return compression;
}

std::size_t EncodedBytes(Codec codec, std::size_t count) {
  constexpr std::size_t kCodesInAWord = 4 * kCodesInAByte;
  if (codec != Codec::kTwoBit) return count * SizeOf(HalfTypeOf(codec));
  return sizeof(float) + (count + kCodesInAWord - 1) / kCodesInAWord * 4;
}

void Compress(const Compression& compression, std::span<const float> values, float* residual,
              std::byte* encoded) {
  if (compression.codec == Codec::kTwoBit) {
    return CompressToTwoBits(compression.threshold, values, residual, encoded);
  }
  Convert(DType::kFloat32, std::as_bytes(values).data(), HalfTypeOf(compression.codec), encoded,
          std::ssize(values));
}

void Decompress(Codec codec, const std::byte* encoded, std::span<float> values) {
  if (codec == Codec::kTwoBit) return DecompressTwoBits(encoded, values);
  Convert(HalfTypeOf(codec), encoded, DType::kFloat32, std::as_writable_bytes(values).data(),
          std::ssize(values));
}

}  // namespace kvstore
