#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/memory.h"
#include "kvstore/options.h"
#include "kvstore/registry.h"
#include "updater/rule.h"

namespace kvstore {

// The rules behind Allreduce's min and max: they replace the value, for every type, and NaN wins.
// Users cannot register names that start with '@'.
inline constexpr const char* kMinRule = "@min";
inline constexpr const char* kMaxRule = "@max";

// Turns an optimizer's name and options into a Rule, from the built-ins and a registry's updaters.
// Each server lane and the local store has its own, in a RuleCache, for one thread at a time.
class UpdaterCatalog {
 public:
  explicit UpdaterCatalog(const Registry& registry);

  // Fails with kNotFound for an unknown name and kInvalidArgument for bad options, listing what is
  // accepted. Every rule takes the boolean option "mean".
  absl::StatusOr<std::shared_ptr<const Rule>> Bind(const std::string& name,
                                                   const Options& options) const;

  std::vector<std::string> UserUpdaterNames() const;

  // Serialises the updaters' `check` functions, so that catalogs on several threads can share them.
  static Registry WithOneCheckAtATime(Registry registry);

 private:
  std::map<std::string, std::shared_ptr<const Updater>> updaters_;
  // Holds the summed gradients that users' updaters are given.
  BufferPool scratch_;
};

}  // namespace kvstore
