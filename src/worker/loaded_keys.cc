#include "worker/loaded_keys.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"

namespace kvstore {
namespace {

void LogPartialMatch(const KeyMatch& match, const std::string& path) {
  LOG_IF(WARNING, !match.missing.empty() || !match.unexpected.empty()) << match.Describe(path);
}

}  // namespace

void LoadedKeys::NoteOptimizers(const std::vector<KeyHistory>& keys) {
  for (const KeyHistory& key : keys) {
    if (key.optimizer.empty()) {
      optimizers_.erase(key.id);
    } else {
      optimizers_[key.id] = key.optimizer;
    }
  }
}

void LoadedKeys::CheckUntrained(const KeySpec& key) const {
  const auto found = optimizers_.find(key.id());
  if (found == optimizers_.end()) return;
  throw ToError(absl::FailedPreconditionError(absl::StrFormat(
      "%s has been trained by optimizer '%s', but this worker has set no optimizer for it, and a "
      "checkpoint holds no hyperparameters. Call SetOptimizer with '%s' on every worker, also on a "
      "restarted one, or with 'assign' if pushes are to replace the value.",
      key.Label(), found->second, found->second)));
}

void LoadedKeys::NoteLoad(const std::string& path, const LoadOptions& options,
                          const KeyMatch& match) {
  const bool has_keys = match.matched > 0 || !match.missing.empty();
  if (!has_keys && !options.allow_unrelated) {
    pending_ = {path, match.unexpected};
    return;
  }
  pending_.reset();
  if (match.matched > 0 || !options.allow_unrelated) LogPartialMatch(match, path);
}

void LoadedKeys::Compare(Op op, std::vector<std::string> made) {
  const KeyMatch match = KeyMatch::Of(std::move(made), pending_->saved);
  if (!Pushes(op)) {
    if (match.IsUnrelated()) LogPartialMatch(match, pending_->path);
    pending_->has_warned = true;
    return;
  }
  ThrowIfError(WithContext(match.CheckRelated(pending_->path),
                           "this push would train from first values, though Load was called"));
  LogPartialMatch(match, pending_->path);
  pending_.reset();
}

}  // namespace kvstore
