#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "checkpoint/reader.h"

namespace kvstore {

// Compares a store's keys with a checkpoint's by name, so that Load can report the differences and
// refuse another model's checkpoint. Workers and the servers' loaders call it, on any thread.
struct KeyMatch {
  // The names may repeat, in any order.
  static KeyMatch Of(std::vector<std::string> in_store, std::vector<std::string> saved);
  // Whether a key is compared. A front end's own records are not: all of its checkpoints have them.
  static bool Counts(const std::string& name) { return !name.starts_with("kvstore."); }

  // True if the store has keys, and the checkpoint has none of them.
  bool IsUnrelated() const { return matched == 0 && !missing.empty(); }
  // Returns a sentence about the checkpoint at `path`, with some names from each side.
  std::string Describe(const std::string& path) const;
  // Fails if IsUnrelated.
  absl::Status CheckRelated(const std::string& path) const;

  std::size_t matched = 0;
  // The sorted names that only the store has, and those that only the checkpoint has.
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

// KeyMatch::CheckRelated for a load into a store that has the `existing` keys.
absl::Status CheckRelated(const Checkpoint& checkpoint,
                          std::span<const std::shared_ptr<const KeySpec>> existing);

}  // namespace kvstore
