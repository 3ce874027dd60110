#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "checkpoint/key_match.h"
#include "worker/backend.h"

namespace kvstore {

// What a worker knows of the keys that it did not train itself: those of a checkpoint, and in a
// restarted worker those of the running job. It refuses the pushes that would discard them.
class LoadedKeys {
 public:
  void NoteOptimizers(const std::vector<KeyHistory>& keys);
  // For a push that has no optimizer, and would so replace the value.
  absl::Status CheckUntrained(const KeySpec& key) const;

  // Logs a partial match. If the worker has made no keys yet, the names are compared when it uses
  // some.
  void NoteLoad(const std::string& path, const LoadOptions& options, const KeyMatch& match);
  bool must_compare(Op op) const {
    return pending_ && (Pushes(op) || (Pulls(op) && !pending_->has_warned));
  }
  // A push fails while the worker has made keys and none of them was loaded. A pull only logs
  // that, since a program may read each key before it makes the next.
  absl::Status Compare(Op op, std::vector<std::string> made);

 private:
  struct Pending {
    std::string path;
    std::vector<std::string> saved;
    bool has_warned = false;
  };

  absl::flat_hash_map<KeyId, std::string> optimizers_;
  std::optional<Pending> pending_;
};

}  // namespace kvstore
