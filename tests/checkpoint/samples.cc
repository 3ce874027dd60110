#include "checkpoint/samples.h"

#include <numeric>

#include "base/status.h"
#include "ndarray/convert.h"

namespace kvstore {

std::shared_ptr<const KeySpec> MakeKey(const std::string& name, DType dtype, const Shape& shape,
                                       std::int64_t block_elements) {
  proto::Key key;
  key.set_name(name);
  key.set_dtype(static_cast<std::uint32_t>(dtype));
  for (const std::int64_t extent : shape) key.add_shape(extent);
  key.set_block_elements(block_elements);
  return std::make_shared<const KeySpec>(ValueOrThrow(KeySpec::FromProto(key)));
}

Blocks CountingBlocks(const std::shared_ptr<const KeySpec>& key, std::int64_t first) {
  Blocks blocks;
  for (std::uint32_t block = 0; block < key->num_blocks(); ++block) {
    std::vector<std::int64_t> numbers(key->ElementCount(block));
    std::iota(numbers.begin(), numbers.end(), first + key->ElementOffset(block));
    const Buffer value = AllocateBuffer(key->ByteCount(block));
    Convert(DType::kInt64, reinterpret_cast<const std::byte*>(numbers.data()), key->dtype(),
            value.data, std::ssize(numbers));
    blocks.push_back({key, block, {.value = value}});
  }
  return blocks;
}

void Append(Blocks& blocks, const Blocks& more) {
  blocks.insert(blocks.end(), more.begin(), more.end());
}

absl::StatusOr<std::vector<std::string>> WriteParts(const std::string& path,
                                                    const std::string& folder, const Blocks& blocks,
                                                    int writers) {
  std::vector<std::string> receipts;
  for (int writer = 0; writer < writers; ++writer) {
    Blocks own;
    for (std::size_t i = writer; i < blocks.size(); i += writers) own.push_back(blocks[i]);
    const absl::StatusOr<std::string> receipt = WritePart(path, folder, writer, own, {});
    KV_RETURN_IF_ERROR(receipt.status());
    receipts.push_back(*receipt);
  }
  return receipts;
}

absl::Status Save(const std::string& path, const Blocks& blocks, const std::string& blob,
                  int writers) {
  const absl::StatusOr<std::string> folder = BeginSave(path);
  KV_RETURN_IF_ERROR(folder.status());
  const auto receipts = WriteParts(path, *folder, blocks, writers);
  absl::Status status =
      receipts.ok() ? PublishSave(path, *folder, *receipts, blob) : receipts.status();
  if (!status.ok()) DiscardSave(path, *folder);
  return status;
}

}  // namespace kvstore
