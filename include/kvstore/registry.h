#pragma once

#include <map>
#include <string>

#include "kvstore/export.h"
#include "kvstore/updater.h"
#include "kvstore/van.h"

namespace kvstore {

// A program's own updaters and vans, by name. Only names travel between processes, so servers need
// the updaters, and servers and workers the van. Adding a name that is taken, also by a built-in,
// throws kInvalidArgument.
class KVSTORE_API Registry {
 public:
  // Makes `name` known to SetOptimizer.
  Registry& AddUpdater(const std::string& name, Updater updater);
  // Adds the updaters of a shared library written against kvstore/plugin.h, all or none.
  Registry& LoadPlugin(const std::string& path);
  // Makes `name` known to KVSTORE_VAN.
  Registry& AddVan(const std::string& name, VanFactory factory);

 private:
  friend class UpdaterCatalog;
  friend class VanCatalog;

  std::map<std::string, Updater> updaters_;
  std::map<std::string, VanFactory> vans_;
};

}  // namespace kvstore
