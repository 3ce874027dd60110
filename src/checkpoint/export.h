#pragma once

#include <string>

#include "absl/status/status.h"

namespace kvstore {

// Writes the values of the checkpoint at `path` as one safetensors file, each whole under its key's
// name. Holds one chunk of them in memory at a time. A failure leaves `out` as it was.
absl::Status ExportCheckpoint(const std::string& path, const std::string& out);

}  // namespace kvstore
