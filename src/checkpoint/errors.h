#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "base/status.h"

// The errors that this folder's readers and writers share, and the guard with which its entry
// points turn exceptions into statuses. Any thread may call these.
namespace kvstore::checkpoint {

inline constexpr const char* kRestoreRemedy = "Restore it from a copy, or use another checkpoint.";

inline absl::Status Damaged(const std::string& file, const std::string& cause) {
  return absl::DataLossError(
      absl::StrFormat("checkpoint file '%s' is damaged: %s. %s", file, cause, kRestoreRemedy));
}

inline std::string DescribeMissing(const std::string& file) {
  return absl::StrFormat("checkpoint file '%s' is missing. %s", file, kRestoreRemedy);
}

inline absl::Status TooNew(const std::string& file, const std::string& cause) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "checkpoint file '%s' %s. Upgrade kvstore to the release that saved it.", file, cause));
}

// Returns function(), or what it throws as a status: allocations and the caller's callbacks may.
template <typename Function>
auto Guarded(const Function& function) -> decltype(function()) {
  try {
    return function();
  } catch (...) {
    return CurrentExceptionStatus();
  }
}

}  // namespace kvstore::checkpoint
