#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"

// Exports a checkpoint as plain safetensors, for other programs. `kvctl checkpoint export` calls it
// on its main thread, and it blocks on storage.
namespace kvstore {

struct ExportOptions {
  // The most bytes of ids and vectors in a file, though each has at least one row.
  std::uint64_t file_bytes = std::uint64_t{1} << 30;
  // How much of a table is sorted in memory at a time.
  std::size_t sort_bytes = std::size_t{64} << 20;
};

// Writes the values of the checkpoint at `path` as one safetensors file, each whole under its key's
// name. Tables that do not fit there go in a folder beside it, which it names. A failure leaves an
// earlier export as it was, and success removes that one's folder.
absl::Status ExportCheckpoint(const std::string& path, const std::string& out,
                              const ExportOptions& options = {});

}  // namespace kvstore
