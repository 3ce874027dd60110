#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"

// Each command gets as many operands as the table in main.cc names, and prints its own result.

namespace kvctl {

using Operands = std::span<const std::string>;

absl::Status ListCheckpoint(Operands operands);
absl::Status VerifyCheckpoint(Operands operands);
absl::Status ExportCheckpoint(Operands operands);
absl::Status DrainServer(Operands operands);

}  // namespace kvctl
