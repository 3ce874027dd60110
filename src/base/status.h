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

namespace kvstore {

// Failures are statuses inside the library and exceptions at its surface.
Error ToError(const absl::Status& status);
absl::Status ToStatus(const Error& error);

void ThrowIfError(const absl::Status& status);

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

// For a catch block. An exception that is not ours counts as a failure of the user's code.
absl::Status CurrentExceptionStatus();

// Runs code that may throw, such as a user's.
template <typename Function>
absl::Status Catching(Function&& function) {
  try {
    std::forward<Function>(function)();
    return absl::OkStatus();
  } catch (...) {
    return CurrentExceptionStatus();
  }
}

// The same code, with "context: " before the message.
absl::Status WithContext(const absl::Status& status, std::string_view context);

std::string ErrnoText(int error_number);

}  // namespace kvstore
