#pragma once

#include <string>
#include <vector>

namespace kvstore {

struct SaveOptions {
  // How many generations stay at the path, with the new one. At least 1.
  int keep = 2;
  // Otherwise NaN in a key that an optimizer trains, or in that optimizer's state, fails the save.
  bool allow_nan = false;
};

struct LoadOptions {
  // Otherwise the load fails if the store has keys and the checkpoint has none of them. If this
  // worker has no keys yet, its pushes fail until it has made one that was loaded.
  bool allow_unrelated = false;
};

// The lists are sorted. They leave out names that begin with "kvstore.", which front ends use for
// their own records.
struct LoadResult {
  std::string blob;
  // This worker has made them, and the checkpoint lacks them. They keep their values.
  std::vector<std::string> missing_keys;
  // The checkpoint has them, and this worker has not made them so far. They are in the store now.
  std::vector<std::string> unexpected_keys;
};

}  // namespace kvstore
