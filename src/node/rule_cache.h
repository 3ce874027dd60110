#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "updater/catalog.h"

namespace kvstore {

// Settings from the wire, and the rule that they make.
struct BoundSettings {
  std::string encoded;
  std::shared_ptr<const Rule> rule;

  // "sgd(lr=0.1)".
  std::string Describe() const;
};

// Every push carries its optimizer's settings, and this cache saves parsing and binding them each
// time. Each server lane has one, and so does the local store. Not thread-safe.
class RuleCache {
 public:
  explicit RuleCache(const Registry& registry) : catalog_(registry) {}

  absl::StatusOr<std::shared_ptr<const BoundSettings>> Bind(const std::string& encoded);

  const UpdaterCatalog& catalog() const { return catalog_; }

 private:
  UpdaterCatalog catalog_;
  absl::flat_hash_map<std::string, std::shared_ptr<const BoundSettings>> bound_;
};

}  // namespace kvstore
