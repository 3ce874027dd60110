#include "checkpoint/export.h"

#include <filesystem>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/errors.h"
#include "checkpoint/file.h"
#include "checkpoint/generations.h"
#include "checkpoint/reader.h"
#include "checkpoint/safetensors.h"

namespace kvstore {
namespace checkpoint {
namespace {

namespace fs = std::filesystem;

std::string DirectoryOf(const fs::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

absl::Status CheckOutput(const std::string& path, const std::string& folder, const fs::path& out) {
  std::error_code ignored;
  // The rename would replace a device, or a link such as /dev/stdout, instead of writing to it.
  const fs::file_status existing = fs::symlink_status(out, ignored);
  if (!out.has_filename() || (fs::exists(existing) && !fs::is_regular_file(existing))) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "'%s' is not a regular file. Give a file's name, such as model.safetensors.",
        out.string()));
  }
  if (fs::equivalent(out, ManifestPath(path), ignored) ||
      fs::equivalent(DirectoryOf(out), fs::path(path) / folder, ignored)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "'%s' is among the checkpoint's own files. Export to another place.", out.string()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> TensorsOf(const Checkpoint& source) {
  std::vector<Tensor> tensors;
  for (const SavedKey& key : source.keys()) {
    const KeySpec& spec = key.spec;
    if (!CanNameTensor(spec.name())) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "key '%s' cannot be exported: a tensor's name must be UTF-8, and not '__metadata__'. "
          "Load the checkpoint, and save that value under another name.",
          absl::CHexEscape(spec.name())));
    }
    tensors.push_back({spec.name(), spec.dtype(), spec.shape(), spec.nbytes()});
  }
  return tensors;
}

absl::Status Export(const std::string& path, const std::string& out) {
  const absl::StatusOr<Checkpoint> source = Checkpoint::Open(path);
  KV_RETURN_IF_ERROR(source.status());
  KV_RETURN_IF_ERROR(CheckOutput(path, source->folder(), out));
  absl::StatusOr<std::vector<Tensor>> tensors = TensorsOf(*source);
  KV_RETURN_IF_ERROR(tensors.status());
  const absl::StatusOr<std::string> header = EncodeHeader(*tensors, {});
  KV_RETURN_IF_ERROR(header.status());

  absl::StatusOr<StagedFile> file = StagedFile::Create(DirectoryOf(out), out);
  KV_RETURN_IF_ERROR(file.status());
  KV_RETURN_IF_ERROR(file->WriteAt(0, BytesOf(*header)));
  for (const Tensor& tensor : *tensors) {
    std::uint64_t offset = tensor.offset;
    KV_RETURN_IF_ERROR(source->StreamValue(tensor.name, [&](std::span<const std::byte> chunk) {
      return file->WriteAt(std::exchange(offset, offset + chunk.size()), chunk);
    }));
  }
  KV_RETURN_IF_ERROR(file->Commit());
  return SyncDirectory(DirectoryOf(out));
}

}  // namespace
}  // namespace checkpoint

absl::Status ExportCheckpoint(const std::string& path, const std::string& out) {
  return checkpoint::Guarded([&] { return checkpoint::Export(path, out); });
}

}  // namespace kvstore
