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

// The built-in optimizers and a registry's updaters.
class UpdaterCatalog {
 public:
  explicit UpdaterCatalog(const Registry& registry);

  // Fails with kNotFound for an unknown name and kInvalidArgument for bad options, listing what is
  // accepted. Every rule takes the boolean option "mean".
  absl::StatusOr<std::shared_ptr<const Rule>> Bind(const std::string& name,
                                                   const Options& options) const;

  std::vector<std::string> UserUpdaterNames() const;

  // For several threads' catalogs: users' `check` functions need not be thread-safe.
  static Registry WithOneCheckAtATime(Registry registry);

 private:
  std::map<std::string, std::shared_ptr<const Updater>> updaters_;
  // For the summed gradients that users' updaters are given.
  BufferPool scratch_;
};

}  // namespace kvstore
