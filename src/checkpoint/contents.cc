#include "checkpoint/contents.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/errors.h"
#include "checkpoint/writer.h"

namespace kvstore::checkpoint {
namespace {

// Returns why `pieces`, which have one name and are sorted, are not exactly the key's blocks.
std::optional<std::string> FindFlaw(const std::vector<Piece>& pieces) {
  const KeySpec& key = *pieces.front().key;
  std::uint32_t next = 0;
  for (const Piece& piece : pieces) {
    if (!HaveSameLayout(key, *piece.key)) {
      return absl::StrFormat("the parts disagree on the type, shape, options or blocks of %s",
                             key.Label());
    }
    if (piece.block < next) {
      return absl::StrFormat("the parts hold block %d of %s twice", piece.block, key.Label());
    }
    if (piece.block > next) break;
    ++next;
  }
  if (next == key.num_blocks()) return std::nullopt;
  return absl::StrFormat("no part holds block %d of %s", next, key.Label());
}

}  // namespace

absl::StatusOr<std::string> ReadBlob(const std::string& directory, const FileRecord& record) {
  KV_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(directory + "/" + record.name));
  KV_RETURN_IF_ERROR(file.CheckSize(record.bytes));
  if (record.bytes > kMaxBlobBytes) return Damaged(file.path(), "it is larger than any blob");
  absl::StatusOr<std::string> blob = file.ReadStart(record.bytes);
  if (blob.ok() && ChecksumOf(BytesOf(*blob)) != record.checksum) {
    return Damaged(file.path(), "it does not match its checksum");
  }
  return blob;
}

absl::StatusOr<Contents> OpenContents(
    const std::string& directory, const std::vector<FileRecord>& parts,
    const std::function<absl::Status(const std::string&)>& refuse) {
  Contents contents;
  for (const FileRecord& part : parts) {
    KV_ASSIGN_OR_RETURN(std::vector<Piece> pieces, OpenPart(directory + "/" + part.name, part));
    // A part's keys are in order, so the place after the last one is a good hint.
    auto hint = contents.end();
    for (Piece& piece : pieces) {
      hint = contents.try_emplace(hint, piece.key->name());
      (hint++)->second.push_back(std::move(piece));
    }
  }
  for (auto& [name, pieces] : contents) {
    std::ranges::sort(pieces, {}, &Piece::block);
    if (const std::optional<std::string> flaw = FindFlaw(pieces)) return refuse(*flaw);
  }
  return contents;
}

}  // namespace kvstore::checkpoint
