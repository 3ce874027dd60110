#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/part_reader.h"
#include "table/partition.h"

namespace kvstore::checkpoint {

// Reads a saved partition's rows or candidates in order, about a chunk at a time. It verifies
// everything except that no id comes twice. Checkpoint and Repartition each create their own, on
// the thread that loads. Throws Error.
class RecordReader {
 public:
  RecordReader(const Piece& piece, Partition::Kind kind);

  // Returns false when no records are left.
  bool NextBatch();

  std::span<const std::int64_t> ids() const { return ids_; }
  const std::byte* record(std::size_t i) const { return buffer_.data() + i * stride_; }
  // Whether record `i` has expired under the options that were saved.
  bool HasExpired(std::size_t i) const;

  [[noreturn]] void RefuseRepeated(std::int64_t id) const;

 private:
  [[noreturn]] void Refuse(const std::string& flaw) const;
  void Check(std::size_t i);

  const Piece& piece_;
  const Partition::Kind kind_;
  const std::size_t stride_;
  std::uint64_t offset_ = 0;
  std::uint64_t live_ = 0;
  // Holds the batch, and then the start of the next record.
  std::vector<std::byte> buffer_;
  std::vector<std::int64_t> ids_;
};

// Returns where the partition has NaN, as NanScan does. Holds its ids in memory. Throws Error.
std::optional<std::string> VerifyRecords(const Piece& piece);

}  // namespace kvstore::checkpoint
