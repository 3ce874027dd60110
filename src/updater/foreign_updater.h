#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kvstore/plugin.h"
#include "kvstore/updater.h"

// Wraps an updater written against the C ABI as a C++ Updater. The plug-in loader and the C API
// call it on the registering thread; the result runs on whichever threads apply updates.
namespace kvstore {

// `declared` is read only during this call. Every copy of the result keeps `owner` alive, such as
// the library that holds the functions.
absl::StatusOr<Updater> ImportUpdater(const KVStoreUpdater* declared,
                                      std::shared_ptr<void> owner = nullptr);

}  // namespace kvstore
