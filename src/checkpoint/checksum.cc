#include "checkpoint/checksum.h"

#include <xxhash.h>

#include "absl/strings/str_cat.h"

namespace kvstore::checkpoint {

std::string ChecksumOf(std::span<const std::byte> bytes) {
  return absl::StrCat(absl::Hex(XXH3_64bits(bytes.data(), bytes.size()), absl::kZeroPad16));
}

}  // namespace kvstore::checkpoint
