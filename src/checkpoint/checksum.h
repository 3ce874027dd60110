#pragma once

#include <cstddef>
#include <span>
#include <string>

// The checksum of a checkpoint's manifest, headers and chunks. The writers and readers in this
// folder call it, on any thread.
namespace kvstore::checkpoint {

inline constexpr std::size_t kChecksumDigits = 16;

// Returns the 64-bit XXH3 hash, in hexadecimal.
std::string ChecksumOf(std::span<const std::byte> bytes);

inline std::span<const std::byte> BytesOf(const std::string& text) {
  return std::as_bytes(std::span(text));
}

}  // namespace kvstore::checkpoint
