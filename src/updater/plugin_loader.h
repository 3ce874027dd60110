#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvstore/updater.h"

namespace kvstore {

struct NamedUpdater {
  std::string name;
  Updater updater;
};

// The updaters of the plug-in at `path`, which stays loaded while a copy of any of them lives.
// Messages leave the path to the caller.
absl::StatusOr<std::vector<NamedUpdater>> LoadUpdaters(const std::string& path);

}  // namespace kvstore
