#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "protocol/key_spec.h"

// A part is a safetensors file with one flat tensor for each array of each block. Its metadata
// describes the blocks.

namespace kvstore::checkpoint {

// An array has a checksum for each chunk of this size, so a piece of a huge one can be read alone.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

struct StoredArray {
  // From the start of the file.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  // Those of its chunks, joined.
  std::string checksums;
};

struct StoredBlock {
  std::shared_ptr<const KeySpec> key;
  std::uint32_t block = 0;
  std::string rule;
  std::int64_t step = 0;
  std::uint64_t rounds = 0;
  // Indexed as below. The value exists, and the master has an entry.
  std::vector<std::optional<StoredArray>> arrays;
};

inline constexpr std::size_t kValueArray = 0;
inline constexpr std::size_t kMasterArray = 1;
inline constexpr std::size_t kFirstStateArray = 2;

DType ArrayDType(const KeySpec& key, std::size_t array);
std::size_t ArrayBytes(const KeySpec& key, std::uint32_t block, std::size_t array);
std::string TensorName(const KeySpec& key, std::uint32_t block, std::size_t array);

// Whether two specs of one name have the same type, shape and blocks.
bool HaveSameLayout(const KeySpec& a, const KeySpec& b);

// At least what `block` adds to a header.
std::size_t HeaderBytesBound(const StoredBlock& block);

// Sets the arrays' offsets. No block may come twice.
absl::StatusOr<std::string> EncodePartHeader(std::span<StoredBlock> blocks);

absl::StatusOr<std::vector<StoredBlock>> DecodePartHeader(const std::string& file,
                                                          const std::string& header,
                                                          std::uint64_t file_bytes);

}  // namespace kvstore::checkpoint
