#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/generations.h"
#include "checkpoint/manifest.h"
#include "checkpoint/part_reader.h"

namespace kvstore::checkpoint {

// Each key's blocks, in order.
using Contents = std::map<std::string, std::vector<Piece>>;

// Opens the parts of a save. Returns refuse(cause) unless they hold every block of their keys once.
absl::StatusOr<Contents> OpenContents(
    const Generation& generation, const std::vector<FileRecord>& parts,
    const std::function<absl::Status(const std::string&)>& refuse);

}  // namespace kvstore::checkpoint
