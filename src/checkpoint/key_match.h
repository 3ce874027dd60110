#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "checkpoint/reader.h"

namespace kvstore {

// A store's keys, compared with a checkpoint's by name.
struct KeyMatch {
  // The names may repeat, in any order.
  static KeyMatch Of(std::vector<std::string> in_store, std::vector<std::string> saved);
  // False for a front end's own records, which every checkpoint of that front end has.
  static bool Counts(const std::string& name) { return !name.starts_with("kvstore."); }

  // True if the store has keys, and the checkpoint has none of them.
  bool IsUnrelated() const { return matched == 0 && !missing.empty(); }
  // A sentence about the checkpoint at `path`, with some names from each side.
  std::string Describe(const std::string& path) const;
  // Fails if IsUnrelated.
  absl::Status CheckRelated(const std::string& path) const;

  std::size_t matched = 0;
  // These are sorted. The first are only in the store, and the second only in the checkpoint.
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

// KeyMatch::CheckRelated for a load into a store that has the `existing` keys.
absl::Status CheckRelated(const Checkpoint& checkpoint,
                          std::span<const std::shared_ptr<const KeySpec>> existing);

}  // namespace kvstore
