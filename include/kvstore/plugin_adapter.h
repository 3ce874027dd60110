#pragma once

#include <map>
#include <memory>
#include <string>

#include "kvstore/export.h"
#include "kvstore/plugin.h"
#include "kvstore/updater.h"

namespace kvstore {

// Offers C++ updaters through the plug-in ABI. A whole plug-in, linked with libkvstore:
//
//   const KVStorePlugin* kvstore_plugin() {
//     static const kvstore::PluginAdapter adapter({{"lamb", MakeLamb()}});
//     return adapter.plugin();
//   }
class KVSTORE_API PluginAdapter {
 public:
  explicit PluginAdapter(const std::map<std::string, Updater>& updaters);
  ~PluginAdapter();

  // Valid while the adapter lives.
  const KVStorePlugin* plugin() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvstore
