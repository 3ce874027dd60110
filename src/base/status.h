#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kvstore/error.h"

#define KV_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status kv_status = (expression); !kv_status.ok()) { \
      return kv_status;                                           \
    }                                                             \
  } while (false)

// Gives `target`, a declaration or a variable, the value of a StatusOr, or returns its failure. It
// expands to several statements, so it needs braces under an `if` or a loop.
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define KV_ASSIGN_OR_RETURN(target, expression)                 \
  auto KV_CONCAT(kv_result_, __LINE__) = (expression);          \
  KV_RETURN_IF_ERROR(KV_CONCAT(kv_result_, __LINE__).status()); \
  target = *std::move(KV_CONCAT(kv_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
#define KV_CONCAT(a, b) KV_CONCAT_TOKENS(a, b)
#define KV_CONCAT_TOKENS(a, b) a##b

// Failures are absl::Status inside the library and Error exceptions at its public surface. Every
// layer uses these functions to convert between the two, on any thread.
namespace kvstore {

Error ToError(const absl::Status& status);
absl::Status ToStatus(const Error& error);

void ThrowIfError(const absl::Status& status);

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

// Converts the exception being handled. One that is not ours counts as a failure of user code.
absl::Status CurrentExceptionStatus();

// Runs code that may throw, such as a user's, and returns what it throws as a status.
template <typename Function>
absl::Status Catching(Function&& function) {
  try {
    std::forward<Function>(function)();
    return absl::OkStatus();
  } catch (...) {
    return CurrentExceptionStatus();
  }
}

// Returns `status` with "context: " before its message. An OK status is returned unchanged.
absl::Status WithContext(const absl::Status& status, std::string_view context);

std::string ErrnoText(int error_number);

}  // namespace kvstore
