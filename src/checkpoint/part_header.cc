#include "checkpoint/part_header.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/errors.h"
#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "ndarray/element.h"

namespace kvstore::checkpoint {
namespace {

constexpr const char* kMetadataEntry = "kvstore";
constexpr const char* kDenseKind = "dense";

Json FromKey(const KeySpec& key) {
  return {{"kind", kDenseKind},
          {"name", FromBytes(key.name())},
          {"dtype", NameOf(key.dtype())},
          {"shape", key.shape()},
          {"block_elements", key.ToProto().block_elements()},
          {"blocks", Json::array()}};
}

Json FromBlock(const StoredBlock& block) {
  Json checksums = Json::array();
  for (const std::optional<StoredArray>& array : block.arrays) {
    checksums.push_back(array ? Json(array->checksums) : Json());
  }
  return {{"index", block.block},
          {"optimizer", FromBytes(block.rule)},
          {"step", block.step},
          {"rounds", block.rounds},
          {"checksums", std::move(checksums)}};
}

std::uint32_t AsDTypeNumber(const Json& value) {
  const auto name = value.get<std::string>();
  for (std::uint32_t number = 0; number <= static_cast<std::uint32_t>(DType::kInt64); ++number) {
    if (NameOf(static_cast<DType>(number)) == name) return number;
  }
  throw Malformed("a key has an unknown type");
}

std::shared_ptr<const KeySpec> AsKey(const Json& entry) {
  proto::Key key;
  key.set_name(AsBytes(entry.at("name")));
  key.set_dtype(AsDTypeNumber(entry.at("dtype")));
  for (const std::int64_t extent : AsShape(entry.at("shape"))) key.add_shape(extent);
  key.set_block_elements(AsCount(entry.at("block_elements")));
  absl::StatusOr<KeySpec> spec = KeySpec::FromProto(key);
  Require(spec.ok(), "a key has an impossible name or size");
  return std::make_shared<const KeySpec>(*std::move(spec));
}

// Takes the tensor out of `header`, so that what is left there belongs to no block.
StoredArray TakeArray(Header& header, const KeySpec& key, std::uint32_t block, std::size_t array,
                      std::string checksums) {
  const auto entry = header.tensors.extract(TensorName(key, block, array));
  Require(!entry.empty(), "it lacks a tensor that its metadata lists");
  const Tensor& tensor = entry.mapped();
  Require(tensor.dtype == ArrayDType(key, array) &&
              tensor.shape == Shape{key.ElementCount(block)} &&
              tensor.bytes == ArrayBytes(key, block, array),
          "a tensor does not fit its key");
  Require(checksums.size() == (tensor.bytes + kChunkBytes - 1) / kChunkBytes * kChecksumDigits,
          "a tensor has the wrong number of checksums");
  return {tensor.offset, tensor.bytes, std::move(checksums)};
}

StoredBlock TakeBlock(Header& header, const std::shared_ptr<const KeySpec>& key,
                      const Json& entry) {
  const std::uint64_t index = AsUnsigned(entry.at("index"));
  Require(index < key->num_blocks(), "a block lies outside its key");
  StoredBlock block = {.key = key,
                       .block = static_cast<std::uint32_t>(index),
                       .rule = AsBytes(entry.at("optimizer")),
                       .step = AsCount(entry.at("step")),
                       .rounds = AsUnsigned(entry.at("rounds"))};
  for (const Json& checksums : AsArray(entry.at("checksums"))) {
    const std::size_t array = block.arrays.size();
    block.arrays.emplace_back();
    if (checksums.is_null()) continue;
    block.arrays[array] = TakeArray(header, *key, block.block, array, checksums.get<std::string>());
  }
  Require(block.arrays.size() >= kFirstStateArray && block.arrays[kValueArray],
          "a block has no value");
  Require(!block.arrays[kMasterArray] || ComputeDType(key->dtype()) != key->dtype(),
          "a key that is not of a half type has a master");
  return block;
}

absl::StatusOr<std::vector<StoredBlock>> TakeBlocks(const std::string& file, Header header) {
  Require(header.metadata.contains(kMetadataEntry), "it has no kvstore metadata");
  const Json description = Json::parse(header.metadata[kMetadataEntry]);
  std::vector<StoredBlock> blocks;
  for (const Json& entry : AsArray(description.at("keys"))) {
    if (const auto kind = entry.at("kind").get<std::string>(); kind != kDenseKind) {
      return TooNew(file, "holds a key of the kind '" + kind + "', which this release cannot read");
    }
    const std::shared_ptr<const KeySpec> key = AsKey(entry);
    for (const Json& block : AsArray(entry.at("blocks"))) {
      blocks.push_back(TakeBlock(header, key, block));
    }
  }
  Require(header.tensors.empty(), "it has a tensor that its metadata does not list");
  return blocks;
}

}  // namespace

DType ArrayDType(const KeySpec& key, std::size_t array) {
  return array == kValueArray ? key.dtype() : ComputeDType(key.dtype());
}

std::size_t ArrayBytes(const KeySpec& key, std::uint32_t block, std::size_t array) {
  return static_cast<std::size_t>(key.ElementCount(block)) * SizeOf(ArrayDType(key, array));
}

std::string TensorName(const KeySpec& key, std::uint32_t block, std::size_t array) {
  const std::string prefix = absl::StrCat(absl::CEscape(key.name()), "/", block, "/");
  if (array >= kFirstStateArray) return absl::StrCat(prefix, "state", array - kFirstStateArray);
  return prefix + (array == kValueArray ? "value" : "master");
}

bool HaveSameLayout(const KeySpec& a, const KeySpec& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && a.ElementCount(0) == b.ElementCount(0);
}

std::size_t HeaderBytesBound(const StoredBlock& block) {
  // A byte of a name can become \377, in a JSON string, in another.
  constexpr std::size_t kEscapedByte = 8;
  constexpr std::size_t kEntry = 256;
  constexpr std::size_t kNumber = 21;
  const std::size_t named_entry = kEntry + kEscapedByte * block.key->name().size();
  std::size_t bound = named_entry + kEntry + kEscapedByte * block.rule.size() +
                      kNumber * (block.key->shape().size() + block.arrays.size());
  for (const std::optional<StoredArray>& array : block.arrays) {
    if (array) bound += named_entry + array->checksums.size();
  }
  return bound;
}

absl::StatusOr<std::string> EncodePartHeader(std::span<StoredBlock> blocks) {
  Json keys = Json::array();
  std::vector<Tensor> tensors;
  std::vector<StoredArray*> arrays;
  const KeySpec* previous = nullptr;
  for (StoredBlock& block : blocks) {
    const KeySpec& key = *block.key;
    if (previous == nullptr || previous->name() != key.name() || !HaveSameLayout(*previous, key)) {
      keys.push_back(FromKey(key));
    }
    previous = &key;
    keys.back()["blocks"].push_back(FromBlock(block));
    for (std::size_t array = 0; array < block.arrays.size(); ++array) {
      if (!block.arrays[array]) continue;
      arrays.push_back(&*block.arrays[array]);
      tensors.push_back({.name = TensorName(key, block.block, array),
                         .dtype = ArrayDType(key, array),
                         .shape = {key.ElementCount(block.block)},
                         .bytes = arrays.back()->bytes});
    }
  }
  absl::StatusOr<std::string> header =
      EncodeHeader(tensors, {{kMetadataEntry, Json{{"keys", std::move(keys)}}.dump()}});
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i]->offset = tensors[i].offset;
  return header;
}

absl::StatusOr<std::vector<StoredBlock>> DecodePartHeader(const std::string& file,
                                                          const std::string& header,
                                                          std::uint64_t file_bytes) {
  return Decoding([&] { return TakeBlocks(file, DecodeHeader(header, file_bytes)); },
                  [&](const std::string& cause) { return Damaged(file, cause); });
}

}  // namespace kvstore::checkpoint
