#include "kvstore/registry.h"

#include <utility>

#include "ndarray/checks.h"
#include "updater/built_in.h"
#include "updater/option_reader.h"

namespace kvstore {

Registry& Registry::AddUpdater(const std::string& name, Updater updater) {
  const auto refuse = [&](const auto&... reason) {
    Refuse("cannot add updater '", name, "': ", reason...);
  };
  if (name.empty() || IsInternalName(name)) {
    refuse("a name must not be empty or start with '@'. Choose another.");
  }
  if (FindBuiltIn(name) != nullptr) {
    refuse("a built-in optimizer has that name. Choose another.");
  }
  if (updaters_.contains(name)) {
    refuse("that name is already registered. Add it only once, or choose another.");
  }
  if (!updater.update) refuse("it has no update function. Set `update`.");
  if (updater.num_states < 0) {
    refuse("num_states is ", updater.num_states, ". Give 0 or more.");
  }
  for (const auto& [option, value] : updater.defaults) {
    if (option == kMeanOption) {
      refuse("the store itself applies the option 'mean'. Remove it from the defaults.");
    }
    if (HasNan(value)) refuse("the default of '", option, "' is NaN. Give a number.");
  }
  updaters_.emplace(name, std::move(updater));
  return *this;
}

}  // namespace kvstore
