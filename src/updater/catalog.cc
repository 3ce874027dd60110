#include "updater/catalog.h"

#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "updater/built_in.h"
#include "updater/option_reader.h"
#include "updater/user_rule.h"

namespace kvstore {

UpdaterCatalog::UpdaterCatalog(const Registry& registry) {
  for (const auto& [name, updater] : registry.updaters_) {
    updaters_.emplace(name, std::make_shared<const Updater>(updater));
  }
}

absl::StatusOr<std::shared_ptr<const Rule>> UpdaterCatalog::Bind(const std::string& name,
                                                                 const Options& options) const {
  OptionReader reader(name, options);
  if (const BuiltIn* built_in = FindBuiltIn(name)) {
    std::shared_ptr<const Rule> rule = built_in->make(reader);
    KV_RETURN_IF_ERROR(reader.Finish());
    return rule;
  }
  if (const auto found = updaters_.find(name); found != updaters_.end()) {
    return BindUserRule(found->second, reader, scratch_);
  }

  std::vector<std::string> known;
  for (const BuiltIn& built_in : BuiltIns()) {
    if (!IsInternalName(built_in.name)) known.emplace_back(built_in.name);
  }
  for (const auto& entry : updaters_) known.push_back(entry.first);
  return absl::NotFoundError(absl::StrCat(
      "there is no optimizer '", name, "'. Use one of ", absl::StrJoin(known, ", "),
      ", or add yours with Registry::AddUpdater or as a plug-in (kvstored --plugin PATH)."));
}

std::vector<std::string> UpdaterCatalog::UserUpdaterNames() const {
  std::vector<std::string> names;
  names.reserve(updaters_.size());
  for (const auto& entry : updaters_) names.push_back(entry.first);
  return names;
}

Registry UpdaterCatalog::WithOneCheckAtATime(Registry registry) {
  const auto mutex = std::make_shared<std::mutex>();
  for (auto& [name, updater] : registry.updaters_) {
    if (!updater.check) continue;
    updater.check = [mutex, check = std::move(updater.check)](const Options& options) {
      const std::lock_guard lock(*mutex);
      check(options);
    };
  }
  return registry;
}

}  // namespace kvstore
