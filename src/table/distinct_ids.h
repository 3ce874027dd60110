#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kvstore {

// A hash table that numbers ids in the order of their first appearance. RowSum owns one, and uses
// it on one thread. It keeps its memory from batch to batch.
class DistinctIds {
 public:
  // Forgets all ids, and makes room for `most`.
  void Reset(std::size_t most) {
    // The table is kept sparse, since a collision costs a mispredicted branch.
    slots_.assign(std::bit_ceil(3 * most + 2), kEmpty);
    shift_ = std::countl_zero(slots_.size() - 1);
    if (ids_.size() < most) ids_.resize(most);
    size_ = 0;
  }

  // Returns the id's number. A new id gets the value that size() had before.
  std::uint32_t Add(std::int64_t id) {
    const auto bits = static_cast<std::uint64_t>(id);
    const std::size_t mask = slots_.size() - 1;
    std::size_t i = (bits ^ (bits >> 29)) * 0x9e3779b97f4a7c15 >> shift_;
    for (; slots_[i] != kEmpty; i = (i + 1) & mask) {
      if (ids_[slots_[i]] == id) return slots_[i];
    }
    ids_[size_] = id;
    return slots_[i] = static_cast<std::uint32_t>(size_++);
  }

  std::size_t size() const { return size_; }
  std::span<const std::int64_t> ids() const { return {ids_.data(), size_}; }

 private:
  static constexpr std::uint32_t kEmpty = ~std::uint32_t{0};

  std::vector<std::uint32_t> slots_;
  int shift_ = 0;
  std::vector<std::int64_t> ids_;
  std::size_t size_ = 0;
};

}  // namespace kvstore
