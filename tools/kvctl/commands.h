#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

// kvctl's commands, which main.cc calls on the main thread. Each gets the operands that the table
// in main.cc names, of which one in brackets may be absent, and prints its own result.

namespace kvctl {

struct Arguments {
  std::vector<std::string> operands;
  // The value of the command's option, which is at least 1, if that was given.
  std::optional<std::uint32_t> option;
  // Whether its flag was given.
  bool flag = false;
};

absl::Status ListCheckpoint(const Arguments& arguments);
absl::Status VerifyCheckpoint(const Arguments& arguments);
absl::Status ExportCheckpoint(const Arguments& arguments);
absl::Status DrainServer(const Arguments& arguments);
absl::Status ShowStatus(const Arguments& arguments);
absl::Status MergeTimelines(const Arguments& arguments);

}  // namespace kvctl
