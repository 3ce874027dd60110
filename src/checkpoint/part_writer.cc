#include "checkpoint/part_writer.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/file.h"
#include "checkpoint/nan_scan.h"
#include "checkpoint/part_header.h"
#include "checkpoint/safetensors.h"
#include "ndarray/element.h"

namespace kvstore::checkpoint {
namespace {

// Well under the format's limit, because parsed JSON takes ten times the memory of its text.
constexpr std::size_t kHeaderBudget = kMaxHeaderBytes / 4;

using Bytes = std::span<const std::byte>;

Buffer ArrayOf(const SavedBlock& block, std::size_t array) {
  if (block.partition) return block.partition->Bytes(Partition::kKinds.at(array));
  const BlockImage& image = block.image;
  if (array >= kFirstStateArray) return image.state[array - kFirstStateArray];
  return array == kValueArray ? image.value : image.master;
}

// Calls visit(offset, chunk).
template <typename Visit>
absl::Status ForEachChunk(const Buffer& buffer, const Progress& progress, const Visit& visit) {
  for (std::size_t offset = 0; offset < buffer.size; offset += kChunkBytes) {
    if (progress && !progress()) return absl::CancelledError("the save was cancelled.");
    KV_RETURN_IF_ERROR(
        visit(offset, Bytes(buffer.data + offset, std::min(kChunkBytes, buffer.size - offset))));
  }
  return absl::OkStatus();
}

absl::Status BadBlock(const SavedBlock& block, const std::string& cause) {
  return absl::InvalidArgumentError(
      absl::StrFormat("cannot save block %d of %s: %s. This is a bug in kvstore; please report it.",
                      block.block, block.key->Label(), cause));
}

// Sorts by key and block, so that the files do not depend on the caller's order.
absl::StatusOr<std::vector<const SavedBlock*>> Sorted(std::span<const SavedBlock> blocks) {
  std::vector<const SavedBlock*> sorted;
  for (const SavedBlock& block : blocks) {
    if (!block.key) {
      return absl::InvalidArgumentError(
          "cannot save a block that has no key. This is a bug in kvstore; please report it.");
    }
    sorted.push_back(&block);
  }
  const auto place = [](const SavedBlock* block) {
    return std::tie(block->key->name(), block->block);
  };
  std::ranges::sort(sorted, {}, place);
  const auto repeated = std::ranges::adjacent_find(sorted, {}, place);
  if (repeated != sorted.end()) return BadBlock(**repeated, "it was given twice");
  return sorted;
}

absl::StatusOr<StoredBlock> DescribePartition(const SavedBlock& block) {
  if (!block.partition || !HaveSameLayout(*block.key, block.partition->spec())) {
    return BadBlock(block, "it has no partition of that table");
  }
  const Partition& partition = *block.partition;
  const Partition::Counters& counters = partition.counters();
  if (counters.step < 0 || counters.state_since > counters.clock ||
      !partition.layout().Fits(*block.key)) {
    return BadBlock(block, "its counters or its layout are impossible");
  }
  StoredBlock stored = {block.key, block.block, partition.layout().rule, counters.step,
                        block.rounds};
  stored.partition = {partition.layout().state_widths, counters,
                      static_cast<std::uint64_t>(partition.CountRows())};
  for (const Partition::Kind kind : Partition::kKinds) {
    stored.arrays.emplace_back(StoredArray{.bytes = partition.Bytes(kind).size});
  }
  return stored;
}

absl::StatusOr<StoredBlock> DescribeImage(const SavedBlock& block) {
  const KeySpec& key = *block.key;
  const BlockImage& image = block.image;
  if (block.partition) return BadBlock(block, "it has a partition, but no table");
  if (image.step < 0) return BadBlock(block, "its step is negative");
  if (image.master.data != nullptr && ComputeDType(key.dtype()) == key.dtype()) {
    return BadBlock(block, "it has a master, but not a half type");
  }
  StoredBlock stored = {block.key, block.block, image.rule, image.step, block.rounds};
  stored.arrays.resize(kFirstStateArray + image.state.size());
  for (std::size_t array = 0; array < stored.arrays.size(); ++array) {
    const Buffer buffer = ArrayOf(block, array);
    if (buffer.data == nullptr && array != kValueArray) continue;
    if (buffer.size != ArrayBytes(key, block.block, array) ||
        (buffer.data == nullptr && buffer.size > 0)) {
      return BadBlock(block, "an array has the wrong size");
    }
    stored.arrays[array] = StoredArray{.bytes = buffer.size};
  }
  return stored;
}

absl::Status RefuseNan(const std::string& where) {
  return absl::FailedPreconditionError(
      where +
      ", so nothing was saved, and the last checkpoint is as it was. Load that one, and look for "
      "the cause, such as a learning rate that is too high. To save all the same, pass allow_nan.");
}

// Checks the block and takes its checksums.
absl::StatusOr<StoredBlock> Describe(const SavedBlock& block, const Progress& progress,
                                     const SaveOptions& options) {
  if (block.block >= block.key->num_blocks()) return BadBlock(block, "the key has no such block");
  KV_ASSIGN_OR_RETURN(StoredBlock stored,
                      block.key->table() ? DescribePartition(block) : DescribeImage(block));
  for (std::size_t array = 0; array < stored.arrays.size(); ++array) {
    if (!stored.arrays[array]) continue;
    const Buffer buffer = ArrayOf(block, array);
    const NanScan scan(stored, array);
    KV_RETURN_IF_ERROR(ForEachChunk(buffer, progress, [&](std::size_t offset, Bytes chunk) {
      stored.arrays[array]->checksums += ChecksumOf(chunk);
      if (options.allow_nan) return absl::OkStatus();
      // Scan the records that end in this chunk, while it is in the cache.
      const std::size_t start = offset / scan.stride() * scan.stride();
      const std::size_t end = (offset + chunk.size()) / scan.stride() * scan.stride();
      const std::optional<std::string> nan = scan.Find({buffer.data + start, end - start});
      return nan ? RefuseNan(*nan) : absl::OkStatus();
    }));
  }
  return stored;
}

// `stored` describes `blocks`.
absl::StatusOr<FileRecord> WriteFile(const Generation& generation, int writer,
                                     std::span<const SavedBlock* const> blocks,
                                     std::span<StoredBlock> stored, const Progress& progress) {
  KV_ASSIGN_OR_RETURN(const std::string header, EncodePartHeader(stored));
  const std::string checksum = ChecksumOf(BytesOf(header));
  FileRecord record = {PartName(writer, checksum), header.size(), checksum};

  KV_ASSIGN_OR_RETURN(StagedFile file,
                      StagedFile::Create(generation.Staging(), generation.PathOf(record.name)));
  KV_RETURN_IF_ERROR(file.WriteAt(0, BytesOf(header)));
  // The arrays are written in the file's order, so that small ones are gathered into one write.
  std::vector<std::pair<std::uint64_t, Buffer>> arrays;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    for (std::size_t array = 0; array < stored[i].arrays.size(); ++array) {
      const std::optional<StoredArray>& place = stored[i].arrays[array];
      if (place) arrays.emplace_back(place->offset, ArrayOf(*blocks[i], array));
    }
  }
  std::ranges::sort(arrays, {}, [](const auto& array) { return array.first; });
  for (const auto& array : arrays) {
    record.bytes += array.second.size;
    KV_RETURN_IF_ERROR(ForEachChunk(array.second, progress, [&](std::size_t offset, Bytes chunk) {
      return file.WriteAt(array.first + offset, chunk);
    }));
  }
  KV_RETURN_IF_ERROR(file.Commit());
  return record;
}

}  // namespace

absl::StatusOr<std::vector<FileRecord>> WritePartFiles(const Generation& generation, int writer,
                                                       std::span<const SavedBlock> blocks,
                                                       const Progress& progress,
                                                       const SaveOptions& options) {
  KV_ASSIGN_OR_RETURN(const std::vector<const SavedBlock*> sorted, Sorted(blocks));
  std::vector<FileRecord> records;
  for (std::span<const SavedBlock* const> left = sorted; !left.empty();) {
    std::vector<StoredBlock> stored;
    for (std::size_t header_bytes = 0;
         stored.size() < left.size() && header_bytes < kHeaderBudget;) {
      KV_ASSIGN_OR_RETURN(StoredBlock block, Describe(*left[stored.size()], progress, options));
      header_bytes += HeaderBytesBound(block);
      stored.push_back(std::move(block));
    }
    KV_ASSIGN_OR_RETURN(FileRecord record,
                        WriteFile(generation, writer, left.first(stored.size()), stored, progress));
    records.push_back(std::move(record));
    left = left.subspan(stored.size());
  }
  KV_RETURN_IF_ERROR(SyncDirectory(generation.Directory()));
  return records;
}

}  // namespace kvstore::checkpoint
