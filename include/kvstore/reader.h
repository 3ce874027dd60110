#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvstore/kvstore.h"

namespace kvstore {

struct KeyInfo {
  std::string name;
  DType dtype;
  // A table's shape is {0, dim}.
  Shape shape;
  // Whether the key is one block, because it is small or unsplit, and so is read atomically.
  bool whole;
  bool table;
};

// A client that only reads a running job's keys: an evaluator, an actor, a serving process. It has
// no rank, no round or collective call waits for it, and it may come and go or die. Thread-safe.
//
// A read sees every update that was acknowledged before it began, and none that a server's death
// could undo. Errors are as for KVStore; when the job ends, calls throw kUnavailable.
class KVSTORE_API Reader {
 public:
  // Fails the pulls that are unfinished.
  ~Reader();
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  // Returns the job's keys, sorted by name.
  std::vector<KeyInfo> Keys();

  // Like KVStore::Pull, but blocks to look up a key the first time. Each block is read atomically,
  // and the blocks of a split key may be of different updates.
  Future Pull(const Key& key, const NDArray& out);
  // Like KVStore::PullRows, with the same lookup as Pull. Each row is read atomically.
  Future PullRows(const Key& key, const NDArray& ids, const NDArray& out);

  // These two need a key that is whole, and return the version that they have read into `out`: the
  // number of updates that the key has had.
  std::int64_t PullWhole(const Key& key, const NDArray& out);
  // Waits for a version above `version`. If none has come after `timeout`, give or take 0.1 s,
  // returns nothing and leaves `out` as it is. Calls on one key take turns, of up to 0.1 s each.
  std::optional<std::int64_t> PullNewer(const Key& key, const NDArray& out, std::int64_t version,
                                        std::chrono::duration<double> timeout);

 private:
  friend class StoreAccess;
  class Impl;
  explicit Reader(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// Connects to the job that `kvlaunch --job-file` has described, and blocks until that has started.
// `registry` is for the job's van, and `config` overrides the file's variables.
KVSTORE_API std::unique_ptr<Reader> Connect(const std::string& job_file,
                                            const Registry& registry = {},
                                            const Options& config = {});

}  // namespace kvstore
