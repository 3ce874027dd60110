#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kvstore/plugin.h"
#include "kvstore/registry.h"
#include "updater/foreign_updater.h"

// Registry::LoadPlugin, which loads a plug-in's shared library and checks its ABI.
namespace kvstore {
namespace {

// The struct's original size. A later field is read only if struct_size covers it.
constexpr std::size_t kMinPluginSize = offsetof(KVStorePlugin, num_updaters) + sizeof(std::size_t);

using Library = std::shared_ptr<void>;
using NamedUpdater = std::pair<std::string, Updater>;

absl::StatusOr<Library> Open(const std::string& path) {
  // dlopen would look for a bare name in the system's folders.
  const std::string file = path.find('/') == std::string::npos ? "./" + path : path;
  if (access(file.c_str(), R_OK) != 0) {
    return absl::NotFoundError(absl::StrCat(
        ErrnoText(errno), ". Give the path of a shared library that this machine can read."));
  }
  void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it does not load (", dlerror(),
        "). Give a shared library built for this machine, with the libraries that it needs."));
  }
  return Library(handle, dlclose);
}

absl::StatusOr<const KVStorePlugin*> FindPlugin(const Library& library) {
  auto* entry = reinterpret_cast<decltype(&kvstore_plugin)>(dlsym(library.get(), "kvstore_plugin"));
  if (entry == nullptr) {
    return absl::InvalidArgumentError(
        "it has no entry point. Define kvstore_plugin() in it, as kvstore/plugin.h declares it.");
  }
  const KVStorePlugin* plugin = nullptr;
  KV_RETURN_IF_ERROR(WithContext(Catching([&] { plugin = entry(); }), "kvstore_plugin() threw"));
  if (plugin == nullptr) {
    return absl::InvalidArgumentError(
        "its kvstore_plugin() returned NULL. Make it return a KVStorePlugin.");
  }
  if (plugin->abi_version != KVSTORE_PLUGIN_ABI_VERSION) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it has ABI version ", plugin->abi_version, ", but this kvstore has version ",
        KVSTORE_PLUGIN_ABI_VERSION, ". Rebuild it against this kvstore's kvstore/plugin.h."));
  }
  if (plugin->struct_size < kMinPluginSize || plugin->updaters == nullptr ||
      plugin->num_updaters == 0) {
    return absl::InvalidArgumentError(
        "its KVStorePlugin is incomplete. Set struct_size, updaters and num_updaters.");
  }
  return plugin;
}

// The plug-in stays loaded while a copy of any of its updaters lives.
absl::StatusOr<std::vector<NamedUpdater>> LoadUpdaters(const std::string& path) {
  KV_ASSIGN_OR_RETURN(const Library library, Open(path));
  KV_ASSIGN_OR_RETURN(const KVStorePlugin* plugin, FindPlugin(library));

  std::vector<NamedUpdater> updaters;
  for (const KVStoreUpdater* declared : std::span(plugin->updaters, plugin->num_updaters)) {
    KV_ASSIGN_OR_RETURN(Updater updater, ImportUpdater(declared, library));
    updaters.emplace_back(declared->name, std::move(updater));
  }
  return updaters;
}

}  // namespace

Registry& Registry::LoadPlugin(const std::string& path) {
  Registry extended;
  extended.updaters_ = updaters_;
  const absl::Status added = Catching([&] {
    for (auto& [name, updater] : ValueOrThrow(LoadUpdaters(path))) {
      extended.AddUpdater(name, std::move(updater));
    }
  });
  ThrowIfError(WithContext(added, "plug-in '" + path + "'"));
  updaters_ = std::move(extended.updaters_);
  return *this;
}

}  // namespace kvstore
