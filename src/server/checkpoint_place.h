#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/config.h"

namespace kvstore {

// Decides which paths a worker may make this server read and write. CheckpointService asks it on
// its storage thread, before it touches any file.
class CheckpointPlace {
 public:
  explicit CheckpointPlace(const Config& config)
      : directory_(config.checkpoint_dir), trusts_workers_(!config.secret.empty()) {}

  // Returns the path to use for one that came over the wire. Blocks on storage.
  absl::StatusOr<std::string> Allow(const std::string& path) const;

 private:
  std::string directory_;
  bool trusts_workers_;
};

}  // namespace kvstore
