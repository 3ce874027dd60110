#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "worker/backend.h"
#include "worker/loaded_keys.h"
#include "worker/optimizer_table.h"

namespace kvstore {

// What a worker knows of its keys, their optimizers and their codecs. It refuses every bad call
// here, before anything is sent: so a failure later on is always the whole job's.
class KeyTable {
 public:
  // With no optimizer, a round's sum replaces the value; without rounds that makes no sense.
  explicit KeyTable(bool has_rounds);

  OptimizerTable& optimizers() { return optimizers_; }
  LoadedKeys& loaded() { return loaded_; }
  // Of the optimizer that a push of `key` would use.
  RuleTraits TraitsFor(const std::string& key) const;

  // The key, with the arrays of state that this optimizer will give it.
  KeySpec WithPlannedStates(const KeySpec& key) const;
  // Those of this worker's keys whose state could grow if the optimizer were set for `key`, or
  // without one for the store.
  std::vector<KeyId> KeysThatGrowUnder(const std::optional<std::string>& key,
                                       const Optimizer& next) const;

  // Null if this worker has not initialised it.
  std::shared_ptr<const KeySpec> Find(const std::string& key) const;
  void Add(const std::shared_ptr<const KeySpec>& key);
  std::vector<std::string> Names() const;

  // Without a key, for the whole store.
  absl::Status SetCompression(const std::optional<std::string>& key, Compression compression);
  // Whether a key that is about to be made can take the codec that was set for it.
  absl::Status CheckCompression(const KeySpec& key) const;

  // `call` has its op, arrays and priority. CheckRowIds is left to the caller, since it may wait.
  absl::Status Complete(const std::string& key, Call& call);

 private:
  struct Entry {
    std::shared_ptr<const KeySpec> spec;
    // The key that was used after this one, the last time.
    Entry* next = this;
  };

  Entry* Use(const std::string& key);
  absl::Status CheckOptimizer(const Optimizer* optimizer, const KeySpec& key, Op op) const;
  Compression CompressionFor(const KeySpec& key, Op op) const;

  std::deque<Entry> entries_;
  // The names are the specs'.
  absl::flat_hash_map<std::string_view, Entry*> keys_;
  Entry* last_used_ = nullptr;
  OptimizerTable optimizers_;
  LoadedKeys loaded_;
  std::shared_ptr<const Optimizer> fallback_;
  Compression compression_;
  absl::flat_hash_map<std::string, Compression> compression_by_key_;
};

}  // namespace kvstore
