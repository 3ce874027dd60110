#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "checkpoint/key_match.h"
#include "worker/backend.h"

namespace kvstore {

// What a worker knows of the keys that it did not train itself: those of a checkpoint, and in a
// restarted worker those of the running job. It refuses pushes that would discard their training.
// It is part of the KeyTable, and is used under the same mutex.
class LoadedKeys {
 public:
  void NoteOptimizers(const std::vector<KeyHistory>& keys);
  // Refuses a push without an optimizer, which would replace the value, if the key has been
  // trained.
  void CheckUntrained(const KeySpec& key) const;

  // Warns if the checkpoint and the worker have only some keys in common. If the worker has made no
  // keys yet, the comparison is put off until it pushes or pulls one.
  void NoteLoad(const std::string& path, const LoadOptions& options, const KeyMatch& match);
  bool must_compare(Op op) const {
    return pending_ && (Pushes(op) || (Pulls(op) && !pending_->has_warned));
  }
  // Makes that comparison. If none of the `made` keys was loaded, a push fails. A pull only warns,
  // since a program may read each key before it makes the next.
  void Compare(Op op, std::vector<std::string> made);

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
