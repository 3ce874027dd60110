#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/generations.h"
#include "checkpoint/manifest.h"
#include "checkpoint/writer.h"

// Writes one server's blocks as part files. WritePart calls it, on a server's checkpoint thread or
// on the thread that saves a local store.
namespace kvstore::checkpoint {

// Checks `blocks`, and writes them durably in as many files as their headers need.
absl::StatusOr<std::vector<FileRecord>> WritePartFiles(const Generation& generation, int writer,
                                                       std::span<const SavedBlock> blocks,
                                                       const Progress& progress,
                                                       const SaveOptions& options);

}  // namespace kvstore::checkpoint
