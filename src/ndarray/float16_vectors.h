#pragma once

#include <cstdint>
#include <span>

#include "kvstore/dtype.h"

// Conversion between float16 and float32 with the CPU's own instructions. Only Convert calls it, on
// any thread.
namespace kvstore {

// The conversions of one instruction set. Each converts the leading whole vectors, with the bits
// that element.h gives, and returns how many elements that was. It stops at a vector that holds a
// NaN, since the instructions would make a signalling NaN quiet. The caller converts the rest.
struct Float16Vectors {
  std::int64_t (*widen)(const Float16* source, float* target, std::int64_t count);
  std::int64_t (*narrow)(const float* source, Float16* target, std::int64_t count);
};

// Returns the sets that this CPU has, widest first. There may be none.
std::span<const Float16Vectors> SupportedFloat16Vectors();

}  // namespace kvstore
