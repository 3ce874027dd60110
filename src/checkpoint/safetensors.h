#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "kvstore/ndarray.h"

// Encodes and decodes safetensors headers, for part files and exports, on any thread. Such a file
// is a little-endian 64-bit length, that much JSON, and then the tensors' bytes with no gaps.
// "Header" here means the length and the JSON.

namespace kvstore::checkpoint {

inline constexpr std::size_t kLengthBytes = 8;
// The reference implementation refuses more.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

struct Tensor {
  // The name is UTF-8, and unique in the file.
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
  std::uint64_t bytes = 0;
  // The offset from the start of the file.
  std::uint64_t offset = 0;
};

using Metadata = std::map<std::string, std::string>;

bool CanNameTensor(const std::string& name);

// Sets each tensor's offset, to a multiple of its element size.
absl::StatusOr<std::string> EncodeHeader(std::span<Tensor> tensors, const Metadata& metadata);

// The length of the JSON, from the first kLengthBytes of a file.
std::uint64_t DecodeLength(const std::string& start);

struct Header {
  absl::flat_hash_map<std::string, Tensor> tensors;
  Metadata metadata;
};

// Checks that the tensors fill the rest of the file. Throws as json.h says.
Header DecodeHeader(const std::string& header, std::uint64_t file_bytes);

}  // namespace kvstore::checkpoint
