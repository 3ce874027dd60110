#include "checkpoint/part_reader.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/errors.h"
#include "checkpoint/safetensors.h"

namespace kvstore::checkpoint {
namespace {

absl::StatusOr<std::string> ReadHeader(const InputFile& file, const FileRecord& record) {
  KV_RETURN_IF_ERROR(file.CheckSize(record.bytes));
  KV_ASSIGN_OR_RETURN(const std::string start, file.ReadStart(kLengthBytes));
  const std::uint64_t length = DecodeLength(start);
  if (length > std::min(kMaxHeaderBytes, file.size())) {
    return Damaged(file.path(), "its header has an impossible length");
  }
  absl::StatusOr<std::string> header = file.ReadStart(kLengthBytes + length);
  if (header.ok() && ChecksumOf(BytesOf(*header)) != record.checksum) {
    return Damaged(file.path(), "its header does not match its checksum");
  }
  return header;
}

absl::Status ReadChunk(const Piece& piece, std::size_t array, std::uint64_t chunk,
                       std::span<std::byte> out) {
  const StoredArray& stored = *piece.arrays[array];
  KV_RETURN_IF_ERROR(piece.file->ReadAt(stored.offset + chunk * kChunkBytes, out));
  if (ChecksumOf(out) == stored.checksums.substr(chunk * kChecksumDigits, kChecksumDigits)) {
    return absl::OkStatus();
  }
  return Damaged(piece.file->path(), absl::StrFormat("tensor '%s' does not match its checksum",
                                                     TensorName(*piece.key, piece.block, array)));
}

}  // namespace

absl::Status Piece::Read(std::size_t array, std::uint64_t offset, std::span<std::byte> out) const {
  std::vector<std::byte> whole_chunk;
  while (!out.empty()) {
    const std::uint64_t chunk = offset / kChunkBytes;
    const std::size_t skipped = offset % kChunkBytes;
    const std::size_t chunk_bytes = std::min(kChunkBytes, arrays[array]->bytes - offset + skipped);
    const std::size_t wanted = std::min(out.size(), chunk_bytes - skipped);
    if (wanted == chunk_bytes) {
      KV_RETURN_IF_ERROR(ReadChunk(*this, array, chunk, out.first(wanted)));
    } else {
      whole_chunk.resize(chunk_bytes);
      KV_RETURN_IF_ERROR(ReadChunk(*this, array, chunk, whole_chunk));
      std::copy_n(whole_chunk.data() + skipped, wanted, out.data());
    }
    offset += wanted;
    out = out.subspan(wanted);
  }
  return absl::OkStatus();
}

absl::Status CheckPart(const std::string& path, const FileRecord& record) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  return file.ok() ? ReadHeader(*file, record).status() : file.status();
}

absl::StatusOr<std::vector<Piece>> OpenPart(const std::string& path, const FileRecord& record) {
  KV_ASSIGN_OR_RETURN(InputFile opened, InputFile::Open(path));
  const auto file = std::make_shared<const InputFile>(std::move(opened));
  KV_ASSIGN_OR_RETURN(const std::string header, ReadHeader(*file, record));
  KV_ASSIGN_OR_RETURN(std::vector<StoredBlock> blocks,
                      DecodePartHeader(path, header, file->size()));

  std::vector<Piece> pieces;
  pieces.reserve(blocks.size());
  for (StoredBlock& block : blocks) pieces.push_back({std::move(block), file});
  return pieces;
}

}  // namespace kvstore::checkpoint
