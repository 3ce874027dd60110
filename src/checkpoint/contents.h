#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/manifest.h"
#include "checkpoint/part_reader.h"

// Opens the files of one save, and checks that they make a whole checkpoint. Checkpoint::Open and
// PublishSave call it, and it blocks their thread on storage.
namespace kvstore::checkpoint {

// Maps each key's name to its saved blocks, in order.
using Contents = std::map<std::string, std::vector<Piece>>;

absl::StatusOr<std::string> ReadBlob(const std::string& directory, const FileRecord& record);

// Opens the parts of a save. Returns refuse(cause) unless they hold every block of their keys once.
absl::StatusOr<Contents> OpenContents(
    const std::string& directory, const std::vector<FileRecord>& parts,
    const std::function<absl::Status(const std::string&)>& refuse);

}  // namespace kvstore::checkpoint
