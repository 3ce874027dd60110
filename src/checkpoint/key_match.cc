#include "checkpoint/key_match.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace kvstore {
namespace {

std::string SomeNames(std::span<const std::string> names) {
  constexpr std::size_t kMostShown = 5;
  const std::span shown = names.first(std::min(names.size(), kMostShown));
  std::string text = absl::StrCat("'", absl::StrJoin(shown, "', '"), "'");
  if (names.size() > kMostShown)
    absl::StrAppend(&text, " and ", names.size() - kMostShown, " more");
  return text;
}

}  // namespace

KeyMatch KeyMatch::Of(std::vector<std::string> in_store, std::vector<std::string> saved) {
  for (std::vector<std::string>* names : {&in_store, &saved}) {
    std::erase_if(*names, [](const std::string& name) { return !Counts(name); });
    std::ranges::sort(*names);
    names->erase(std::unique(names->begin(), names->end()), names->end());
  }
  KeyMatch match;
  std::ranges::set_difference(in_store, saved, std::back_inserter(match.missing));
  std::ranges::set_difference(saved, in_store, std::back_inserter(match.unexpected));
  match.matched = in_store.size() - match.missing.size();
  return match;
}

std::string KeyMatch::Describe(const std::string& path) const {
  std::string text =
      absl::StrFormat("the checkpoint at '%s' has %s of the store's %d key(s).", path,
                      matched == 0 ? "none" : absl::StrCat(matched), matched + missing.size());
  if (!missing.empty()) absl::StrAppend(&text, " Only the store has ", SomeNames(missing), ".");
  if (!unexpected.empty()) {
    absl::StrAppend(&text, " Only the checkpoint has ", SomeNames(unexpected), ".");
  }
  return text;
}

absl::Status KeyMatch::CheckRelated(const std::string& path) const {
  if (!IsUnrelated()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      Describe(path) +
      " Give the keys the names that were saved, or load another checkpoint. To load this one "
      "beside the store's keys, pass allow_unrelated to Load.");
}

absl::Status CheckRelated(const Checkpoint& checkpoint,
                          std::span<const std::shared_ptr<const KeySpec>> existing) {
  std::vector<std::string> in_store;
  for (const auto& key : existing) {
    if (KeyMatch::Counts(key->name()) && checkpoint.Find(key->name())) return absl::OkStatus();
    in_store.push_back(key->name());
  }
  if (in_store.empty()) return absl::OkStatus();
  std::vector<std::string> saved;
  for (const SavedKey& key : checkpoint.keys()) saved.push_back(key.spec.name());
  return KeyMatch::Of(std::move(in_store), std::move(saved)).CheckRelated(checkpoint.path());
}

}  // namespace kvstore
