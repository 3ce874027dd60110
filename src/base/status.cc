#include "base/status.h"

#include <array>
#include <new>
#include <system_error>

#include "base/address_space.h"

namespace kvstore {
namespace {

constexpr std::array<std::pair<ErrorCode, absl::StatusCode>, 9> kCodes = {{
    {ErrorCode::kInvalidArgument, absl::StatusCode::kInvalidArgument},
    {ErrorCode::kNotFound, absl::StatusCode::kNotFound},
    {ErrorCode::kFailedPrecondition, absl::StatusCode::kFailedPrecondition},
    {ErrorCode::kResourceExhausted, absl::StatusCode::kResourceExhausted},
    {ErrorCode::kUnavailable, absl::StatusCode::kUnavailable},
    {ErrorCode::kDeadlineExceeded, absl::StatusCode::kDeadlineExceeded},
    {ErrorCode::kAborted, absl::StatusCode::kAborted},
    {ErrorCode::kDataLoss, absl::StatusCode::kDataLoss},
    {ErrorCode::kInterrupted, absl::StatusCode::kCancelled},
}};

}  // namespace

Error ToError(const absl::Status& status) {
  const std::string message(status.message());
  for (const auto& [ours, theirs] : kCodes) {
    if (theirs == status.code()) return {ours, message};
  }
  return {ErrorCode::kInternal, message};
}

absl::Status ToStatus(const Error& error) {
  for (const auto& [ours, theirs] : kCodes) {
    if (ours == error.code()) return {theirs, error.what()};
  }
  return absl::InternalError(error.what());
}

void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw ToError(status);
}

absl::Status CurrentExceptionStatus() {
  try {
    throw;
  } catch (const Error& error) {
    return ToStatus(error);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(MemoryRemedy().insert(0, "out of memory. "));
  } catch (const std::exception& error) {
    return absl::AbortedError(error.what());
  } catch (...) {
    return absl::AbortedError("an exception that is not a std::exception was thrown");
  }
}

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), std::string(context) + ": " + std::string(status.message())};
}

std::string ErrnoText(int error_number) { return std::generic_category().message(error_number); }

}  // namespace kvstore
