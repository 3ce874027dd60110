#include "checkpoint/restore.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/part_header.h"

namespace kvstore {
namespace {

// For a key that the store does not have.
KeySpec NewLayout(const SavedKey& saved, int servers) {
  if (!saved.spec.table()) return saved.spec;
  TableOptions options = *saved.spec.table();
  options.partitions = std::max(options.partitions, KeySpec::DefaultPartitions(servers));
  const std::uint64_t row_in_each =
      options.partitions * (saved.record_bytes + RecordStore::kMostIndexBytesPerRecord);
  if (options.max_bytes != 0 && options.max_bytes < row_in_each) return saved.spec;
  return KeySpec::ForTable(saved.spec.name(), options, servers).value_or(saved.spec);
}

absl::Status CheckLoadable(const KeySpec& layout, const KeySpec& saved) {
  if (layout.name() != saved.name()) return layout.CheckSameKey(saved);
  if (checkpoint::HaveSameType(layout, saved)) return absl::OkStatus();
  const char* remedy = "Load a checkpoint of the same model.";
  if (!layout.table() != !saved.table()) {
    remedy = saved.table() ? "Make it with InitTable, or give it another name."
                           : "Make it with Init, or give it another name.";
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %s in the store, but %s in the checkpoint. %s", layout.Label(),
                      layout.DescribeType(), saved.DescribeType(), remedy));
}

// Fills in the image or the partition.
absl::Status ReadContents(const Checkpoint& checkpoint, SavedBlock& block) {
  if (block.key->table()) {
    absl::StatusOr<Partition> partition = checkpoint.ReadPartition(block.key, block.block);
    KV_RETURN_IF_ERROR(partition.status());
    block.partition = *std::move(partition);
  } else {
    absl::StatusOr<BlockImage> image = checkpoint.Read(*block.key, block.block);
    KV_RETURN_IF_ERROR(image.status());
    block.image = *std::move(image);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadBlocks(const Checkpoint& checkpoint,
                        std::span<const std::shared_ptr<const KeySpec>> existing,
                        const std::function<bool(KeyId key, std::uint32_t block)>& wanted,
                        const std::function<bool(SavedBlock)>& take, int servers) {
  absl::flat_hash_map<KeyId, std::shared_ptr<const KeySpec>> layouts;
  layouts.reserve(std::max(existing.size(), checkpoint.keys().size()));
  for (const auto& key : existing) layouts[key->id()] = key;
  for (const SavedKey& saved : checkpoint.keys()) {
    std::shared_ptr<const KeySpec>& layout = layouts[saved.spec.id()];
    if (!layout) layout = std::make_shared<KeySpec>(NewLayout(saved, servers));
    KV_RETURN_IF_ERROR(CheckLoadable(*layout, saved.spec));
  }
  for (const SavedKey& saved : checkpoint.keys()) {
    const std::shared_ptr<const KeySpec>& layout = layouts[saved.spec.id()];
    for (std::uint32_t block = 0; block < layout->num_blocks(); ++block) {
      if (!wanted(layout->id(), block)) continue;
      SavedBlock read = {.key = layout, .block = block, .rounds = saved.rounds};
      KV_RETURN_IF_ERROR(ReadContents(checkpoint, read));
      if (!take(std::move(read))) return absl::CancelledError("the load was cancelled.");
    }
  }
  return absl::OkStatus();
}

}  // namespace kvstore
