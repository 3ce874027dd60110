#pragma once

#include <algorithm>
#include <span>

#include "base/memory.h"
#include "protocol/codec.h"

namespace kvstore {

// Compresses one worker's pushes of one block, and keeps the residual that 2bit carries from each
// push to the next. A lane or the local store has one for each block. Not thread-safe.
class Encoder {
 public:
  // A push that is sent again before End gets the same bytes, since 2bit must add a gradient to its
  // residual only once.
  Buffer Encode(const Compression& compression, const Buffer& gradient, BufferPool& pool) {
    if (unanswered_.data != nullptr) return unanswered_;
    const std::span values(reinterpret_cast<const float*>(gradient.data),
                           gradient.size / sizeof(float));
    const bool has_residual = compression.codec == Codec::kTwoBit;
    if (has_residual && residual_.data == nullptr) {
      residual_ = AllocateBuffer(gradient.size);
      std::fill_n(residual_.data, residual_.size, std::byte{0});
    }
    Buffer encoded = pool.Take(EncodedBytes(compression.codec, values.size()));
    Compress(compression, values, reinterpret_cast<float*>(residual_.data), encoded.data);
    if (has_residual) unanswered_ = encoded;
    return encoded;
  }

  void End() { unanswered_ = {}; }

 private:
  Buffer residual_;
  Buffer unanswered_;
};

}  // namespace kvstore
