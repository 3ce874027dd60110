#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kvstore/options.h"
#include "kvstore/plugin.h"

// Converts hyperparameters between Options and the C ABI's KVStoreOption. Both sides of the plug-in
// interface and the C API call it, on any thread.
namespace kvstore {

// The result points into `name` and `value`.
KVStoreOption ToPluginOption(const std::string& name, const OptionValue& value);

// Fails with kInvalidArgument if an option is malformed or repeated.
absl::StatusOr<Options> FromPluginOptions(std::span<const KVStoreOption> options);

}  // namespace kvstore
