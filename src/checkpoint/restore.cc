#include "checkpoint/restore.h"

#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "ndarray/access.h"

namespace kvstore {

absl::Status ReadBlocks(const Checkpoint& checkpoint,
                        std::span<const std::shared_ptr<const KeySpec>> existing,
                        const std::function<bool(KeyId key, std::uint32_t block)>& wanted,
                        const std::function<bool(SavedBlock)>& take) {
  std::map<KeyId, std::shared_ptr<const KeySpec>> layouts;
  for (const auto& key : existing) layouts[key->id()] = key;
  for (const SavedKey& saved : checkpoint.keys()) {
    std::shared_ptr<const KeySpec>& layout = layouts[saved.spec.id()];
    if (!layout) layout = std::make_shared<KeySpec>(saved.spec);
    const absl::Status same = layout->CheckSameKey(saved.spec);
    if (!absl::IsInvalidArgument(same)) {
      KV_RETURN_IF_ERROR(same);
      continue;
    }
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is %s in the store, but %s in the checkpoint. Load a checkpoint of the same model.",
        layout->Label(), Describe(layout->dtype(), layout->shape()),
        Describe(saved.spec.dtype(), saved.spec.shape())));
  }
  for (const SavedKey& saved : checkpoint.keys()) {
    const std::shared_ptr<const KeySpec>& layout = layouts[saved.spec.id()];
    for (std::uint32_t block = 0; block < layout->num_blocks(); ++block) {
      if (!wanted(layout->id(), block)) continue;
      absl::StatusOr<BlockImage> image = checkpoint.Read(*layout, block);
      KV_RETURN_IF_ERROR(image.status());
      if (!take({layout, block, *std::move(image), saved.rounds}))
        return absl::CancelledError("the load was cancelled.");
    }
  }
  return absl::OkStatus();
}

}  // namespace kvstore
