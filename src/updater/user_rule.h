#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/memory.h"
#include "kvstore/updater.h"
#include "updater/option_reader.h"
#include "updater/rule.h"

namespace kvstore {

// A user's updater as a rule. Fails with kInvalidArgument if the options do not fit its defaults,
// or if its check throws.
absl::StatusOr<std::shared_ptr<const Rule>> BindUserRule(std::shared_ptr<const Updater> updater,
                                                         OptionReader& options,
                                                         const BufferPool& scratch);

}  // namespace kvstore
