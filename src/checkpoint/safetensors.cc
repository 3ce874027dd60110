#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "checkpoint/json.h"

namespace kvstore::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "Files are written from memory as is.");

constexpr const char* kMetadataName = "__metadata__";
constexpr std::size_t kLargestElement = 8;
// In the order of DType.
constexpr std::array<const char*, 6> kTypeNames = {"F32", "F64", "F16", "BF16", "I32", "I64"};

DType AsDType(const Json& value) {
  const auto* found = std::ranges::find(kTypeNames, value.get<std::string>());
  Require(found != kTypeNames.end(), "a tensor has an unknown type");
  return static_cast<DType>(found - kTypeNames.begin());
}

}  // namespace

bool CanNameTensor(const std::string& name) {
  try {
    static_cast<void>(Json(name).dump());
  } catch (const Json::type_error&) {
    return false;
  }
  return name != kMetadataName;
}

absl::StatusOr<std::string> EncodeHeader(std::span<Tensor> tensors, const Metadata& metadata) {
  // Padding is not allowed, but with the widest elements first none is needed.
  std::vector<Tensor*> in_file_order;
  for (Tensor& tensor : tensors) in_file_order.push_back(&tensor);
  std::ranges::stable_sort(in_file_order, std::greater(),
                           [](const Tensor* tensor) { return SizeOf(tensor->dtype); });

  Json document = Json::object();
  if (!metadata.empty()) document[kMetadataName] = metadata;
  std::uint64_t end = 0;
  for (Tensor* tensor : in_file_order) {
    tensor->offset = std::exchange(end, end + tensor->bytes);
    document[tensor->name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(tensor->dtype))},
                              {"shape", tensor->shape},
                              {"data_offsets", {tensor->offset, end}}};
  }

  std::string header = std::string(kLengthBytes, '\0') + document.dump();
  header.resize((header.size() + kLargestElement - 1) / kLargestElement * kLargestElement, ' ');
  if (header.size() > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d tensors need a header of %d bytes, but safetensors allows %d. Use fewer keys, or "
        "shorter names.",
        tensors.size(), header.size(), kMaxHeaderBytes));
  }
  const std::uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  for (Tensor& tensor : tensors) tensor.offset += header.size();
  return header;
}

std::uint64_t DecodeLength(const std::string& start) {
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  return length;
}

Header DecodeHeader(const std::string& header, std::uint64_t file_bytes) {
  const Json document = Json::parse(header.begin() + kLengthBytes, header.end());
  Header decoded;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> extents;
  for (const auto& [name, entry] : document.get_ref<const Json::object_t&>()) {
    if (name == kMetadataName) {
      entry.get_to(decoded.metadata);
      continue;
    }
    const Json& offsets = entry.at("data_offsets");
    const auto [begin, end] =
        extents.emplace_back(AsUnsigned(offsets.at(0)), AsUnsigned(offsets.at(1)));
    Require(begin <= end, "a tensor ends before it begins");
    decoded.tensors[name] = {.name = name,
                             .dtype = AsDType(entry.at("dtype")),
                             .shape = AsShape(entry.at("shape")),
                             .bytes = end - begin,
                             .offset = header.size() + begin};
  }

  std::ranges::sort(extents);
  std::uint64_t covered = 0;
  for (const auto& [begin, end] : extents) {
    Require(begin == covered, "its tensors overlap or leave a gap");
    covered = end;
  }
  Require(covered == file_bytes - header.size(), "its tensors do not fill it");
  return decoded;
}

}  // namespace kvstore::checkpoint
