#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace kvstore::checkpoint {

inline constexpr std::size_t kChecksumDigits = 16;

// XXH3's 64 bits, in hexadecimal.
std::string ChecksumOf(std::span<const std::byte> bytes);

inline std::span<const std::byte> BytesOf(const std::string& text) {
  return std::as_bytes(std::span(text));
}

}  // namespace kvstore::checkpoint
