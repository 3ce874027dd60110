#pragma once

#include <string>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "base/config.h"

namespace kvstore::pslite {

struct Settings {
  Config job;
  // For Listen: where this node takes requests, as every role does.
  Config listening;
};

// ps::Environment's state. Thread-safe, and what is found stays valid.
void OverrideVariables(const std::unordered_map<std::string, std::string>& values);
const char* FindVariable(const char* name);

absl::StatusOr<Settings> ReadSettings();

}  // namespace kvstore::pslite
