#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kvstore/dtype.h"
#include "kvstore/options.h"

// Gradient compression: the encodings in which a push's float32 elements can travel. The worker's
// lanes compress and the server's lanes decompress. The functions keep no state.
namespace kvstore {

enum class Codec : std::uint8_t { kNone, kFloat16, kBFloat16, kTwoBit };

const char* NameOf(Codec codec);
// `codec` must be kFloat16 or kBFloat16.
DType HalfTypeOf(Codec codec);

struct Compression {
  static absl::StatusOr<Compression> Parse(const std::string& codec, const Options& options);

  Codec codec = Codec::kNone;
  // Only kTwoBit uses this.
  float threshold = 0;
};

// These three functions do not accept kNone.

std::size_t EncodedBytes(Codec codec, std::size_t count);
// kTwoBit adds `values` to `residual`, and leaves there what it has not sent. The others ignore it.
void Compress(const Compression& compression, std::span<const float> values, float* residual,
              std::byte* encoded);
void Decompress(Codec codec, const std::byte* encoded, std::span<float> values);

}  // namespace kvstore
