#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/memory.h"
#include "kvstore/updater.h"
#include "updater/option_reader.h"
#include "updater/rule.h"

// Adapts a user's Updater to the Rule interface. UpdaterCatalog::Bind calls it, and the rule then
// calls the updater on whichever threads update blocks.
namespace kvstore {

// Fails with kInvalidArgument if the options do not fit the defaults, or the check throws.
absl::StatusOr<std::shared_ptr<const Rule>> BindUserRule(std::shared_ptr<const Updater> updater,
                                                         OptionReader& options,
                                                         const BufferPool& scratch);

}  // namespace kvstore
