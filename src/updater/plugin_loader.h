#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvstore/updater.h"

// Loads a plug-in's shared library and checks its ABI. Registry::LoadPlugin calls it, on the user's
// thread.
namespace kvstore {

struct NamedUpdater {
  std::string name;
  Updater updater;
};

// Returns the updaters of the plug-in at `path`, which stays loaded while a copy of any of them
// lives. An error does not name the path; the caller adds it.
absl::StatusOr<std::vector<NamedUpdater>> LoadUpdaters(const std::string& path);

}  // namespace kvstore
