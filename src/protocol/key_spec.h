#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "base/config.h"
#include "kvstore/ndarray.h"
#include "protocol/control.pb.h"

namespace kvstore {

// A key's name on the wire: a hash of its text. Init refuses the rare second name with one hash.
using KeyId = std::uint64_t;

// Each Allreduce and Broadcast has a scratch key, whose id is its epoch. No name hashes to those.
inline bool IsScratch(KeyId key) { return key >> 32 == 0; }

// With the longest names, that is a quarter of what a header can hold.
inline constexpr int kKeysInAMessage = 1000;

KeyId KeyIdOf(const std::string& name);

// A key, and how it is cut into blocks: the units of placement, transfer and update.
class KeySpec {
 public:
  static constexpr std::size_t kBlockBytes = Tuning::kBlockBytes;
  static constexpr std::size_t kMaxNameBytes = 4096;

  // Checks the name.
  static absl::StatusOr<KeySpec> For(const std::string& name, const NDArray& value, bool unsplit,
                                     std::size_t block_bytes = kBlockBytes);
  // Checks everything.
  static absl::StatusOr<KeySpec> FromProto(const proto::Key& key);
  proto::Key ToProto() const;
  // The same layout, as the scratch key of the call that `meeting` has opened.
  KeySpec AsScratch(const proto::Meeting& meeting) const;

  KeyId id() const { return id_; }
  // Of a scratch key: the number of the map under which its call began.
  std::uint64_t map_number() const { return map_number_; }
  const std::string& name() const { return name_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::size_t nbytes() const { return static_cast<std::size_t>(size_) * element_bytes_; }

  // At least 1, even for a key with no elements.
  std::uint32_t num_blocks() const { return num_blocks_; }
  std::int64_t ElementOffset(std::uint32_t block) const { return block * block_elements_; }
  std::int64_t ElementCount(std::uint32_t block) const {
    return std::min(block_elements_, size_ - ElementOffset(block));
  }
  std::size_t ByteOffset(std::uint32_t block) const {
    return static_cast<std::size_t>(ElementOffset(block)) * element_bytes_;
  }
  std::size_t ByteCount(std::uint32_t block) const {
    return static_cast<std::size_t>(ElementCount(block)) * element_bytes_;
  }

  // "key 'w'", or the collective call.
  std::string Label() const;
  // Whether `other` could be the same key's, however it is split.
  absl::Status CheckSameKey(const KeySpec& other) const;

 private:
  KeySpec() = default;

  KeyId id_ = 0;
  std::uint64_t map_number_ = 0;
  std::string name_;
  DType dtype_ = DType::kFloat32;
  Shape shape_;
  std::int64_t size_ = 0;
  std::size_t element_bytes_ = 0;
  std::int64_t block_elements_ = 0;
  std::uint32_t num_blocks_ = 0;
};

}  // namespace kvstore
