#pragma once

#include <string>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "base/config.h"

// Reads a ps-lite program's settings from the environment and from its own overrides.
// postoffice.cc calls these functions from any of the program's threads.
namespace kvstore::pslite {

struct Settings {
  Config job;
  // For Listen: where this node takes requests, as every role does.
  Config listening;
};

// These two are behind ps::Environment. A string that is found stays valid for ever.
void OverrideVariables(const std::unordered_map<std::string, std::string>& values);
const char* FindVariable(const char* name);

absl::StatusOr<Settings> ReadSettings();

}  // namespace kvstore::pslite
