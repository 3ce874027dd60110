#pragma once

#include <string>
#include <vector>

namespace kvstore {

struct SaveOptions {
  // How many generations stay at the path, with the new one. At least 1.
  int keep = 2;
  // Unless this is set, NaN in a key that an optimizer trains, or in its state, fails the save.
  bool allow_nan = false;
};

struct LoadOptions {
  // Unless this is set, the load fails if the store has keys and the checkpoint has none of them.
  // If this worker has no keys yet, its pushes fail until it has made one that was loaded.
  bool allow_unrelated = false;
};

// The lists are sorted. They leave out names that begin with "kvstore.", which front ends use for
// their own records.
struct LoadResult {
  std::string blob;
  // The keys that this worker has made and the checkpoint lacks. They keep their values.
  std::vector<std::string> missing_keys;
  // The checkpoint's keys that this worker has not made so far. The load adds them to the store.
  std::vector<std::string> unexpected_keys;
};

}  // namespace kvstore
