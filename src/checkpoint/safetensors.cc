#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/memory.h"
#include "checkpoint/json.h"

namespace kvstore::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "Files are written from memory as is.");

constexpr const char* kMetadataName = "__metadata__";
constexpr std::size_t kLargestElement = 8;
// In the order of DType.
constexpr std::array<const char*, 6> kTypeNames = {"F32", "F64", "F16", "BF16", "I32", "I64"};

DType AsDType(JsonValue value) {
  const auto* found = std::ranges::find(kTypeNames, AsText(value));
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

  JsonMembers entries;
  entries.reserve(tensors.size() + 1);
  JsonMembers texts;
  for (const auto& [name, text] : metadata) texts.emplace_back(name, StringText(text));
  if (!texts.empty()) entries.emplace_back(kMetadataName, ObjectText(std::move(texts)));
  std::uint64_t end = 0;
  for (Tensor* tensor : in_file_order) {
    tensor->offset = std::exchange(end, end + tensor->bytes);
    entries.emplace_back(
        tensor->name,
        absl::StrCat(R"({"data_offsets":[)", tensor->offset, ",", end, R"(],"dtype":")",
                     kTypeNames.at(static_cast<std::size_t>(tensor->dtype)), R"(","shape":)",
                     ArrayText(tensor->shape), "}"));
  }

  std::string header = std::string(kLengthBytes, '\0') + ObjectText(std::move(entries));
  header.resize(RoundUp(header.size(), kLargestElement), ' ');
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
  const JsonDocument document(std::string_view(header).substr(kLengthBytes));
  Header decoded;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> extents;
  for (const auto [key, entry] : Members(document.root())) {
    const std::string name(key);
    if (name == kMetadataName) {
      for (const auto [label, text] : Members(entry)) {
        decoded.metadata[std::string(label)] = AsText(text);
      }
      continue;
    }
    const JsonValue offsets = Member(entry, "data_offsets");
    const auto [begin, end] =
        extents.emplace_back(AsUnsigned(Element(offsets, 0)), AsUnsigned(Element(offsets, 1)));
    Require(begin <= end, "a tensor ends before it begins");
    decoded.tensors[name] = {.name = name,
                             .dtype = AsDType(Member(entry, "dtype")),
                             .shape = AsShape(Member(entry, "shape")),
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
