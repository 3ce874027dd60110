#include "c_api/boundary.h"

#include <optional>

#include "base/status.h"
#include "kvstore/interrupt.h"
#include "ndarray/checks.h"
#include "updater/plugin_options.h"

namespace kvstore::c_api {
namespace {

static_assert(KVSTORE_INVALID_ARGUMENT == static_cast<int>(ErrorCode::kInvalidArgument));
static_assert(KVSTORE_NOT_FOUND == static_cast<int>(ErrorCode::kNotFound));
static_assert(KVSTORE_FAILED_PRECONDITION == static_cast<int>(ErrorCode::kFailedPrecondition));
static_assert(KVSTORE_RESOURCE_EXHAUSTED == static_cast<int>(ErrorCode::kResourceExhausted));
static_assert(KVSTORE_UNAVAILABLE == static_cast<int>(ErrorCode::kUnavailable));
static_assert(KVSTORE_DEADLINE_EXCEEDED == static_cast<int>(ErrorCode::kDeadlineExceeded));
static_assert(KVSTORE_ABORTED == static_cast<int>(ErrorCode::kAborted));
static_assert(KVSTORE_DATA_LOSS == static_cast<int>(ErrorCode::kDataLoss));
static_assert(KVSTORE_INTERNAL == static_cast<int>(ErrorCode::kInternal));
static_assert(KVSTORE_INTERRUPTED == static_cast<int>(ErrorCode::kInterrupted));

static_assert(KVSTORE_FLOAT16 == static_cast<int>(DType::kFloat16));
static_assert(KVSTORE_BFLOAT16 == static_cast<int>(DType::kBFloat16));
static_assert(KVSTORE_INT32 == static_cast<int>(DType::kInt32));
static_assert(KVSTORE_INT64 == static_cast<int>(DType::kInt64));

struct InterruptCheck {
  std::int32_t (*interrupted)(void* context) = nullptr;
  void* context = nullptr;
  // True while `interrupted` runs, so that the calls which it makes do not call it again.
  bool running = false;
};

thread_local InterruptCheck interrupt_check;

bool Interrupted() {
  InterruptCheck& check = interrupt_check;
  if (check.interrupted == nullptr) return false;
  check.running = true;
  const bool answer = check.interrupted(check.context) != 0;
  check.running = false;
  return answer;
}

// An exit handler may call us after this thread's objects have been destroyed.
struct LastError {
  static thread_local inline bool destroyed = false;
  std::string message;
  ~LastError() { destroyed = true; }
};

thread_local LastError last_error;

}  // namespace

KVStoreStatus Guarded(absl::FunctionRef<void()> body) {
  try {
    std::optional<InterruptScope> scope;
    if (interrupt_check.interrupted != nullptr && !interrupt_check.running) {
      scope.emplace(Interrupted);
    }
    body();
    return KVSTORE_OK;
  } catch (...) {
    const Error error = ToError(CurrentExceptionStatus());
    if (!LastError::destroyed) last_error.message = error.what();
    return static_cast<KVStoreStatus>(error.code());
  }
}

void RefuseNull(const std::string& name) { Refuse(name, " is NULL. Pass a valid pointer."); }

std::vector<Key> Keys(const char* const* keys, std::size_t count) {
  std::vector<Key> converted;
  converted.reserve(count);
  for (const char* key : List(keys, count, "keys")) {
    if (key == nullptr) RefuseNull(absl::StrCat("keys[", converted.size(), "]"));
    converted.emplace_back(key);
  }
  return converted;
}

std::vector<NDArray> Arrays(KVStoreArray* const* handles, std::size_t count, const char* name) {
  std::vector<NDArray> arrays;
  arrays.reserve(count);
  for (const KVStoreArray* handle : List(handles, count, name)) {
    if (handle == nullptr) RefuseNull(absl::StrCat(name, "[", arrays.size(), "]"));
    arrays.push_back(handle->array);
  }
  return arrays;
}

Options ToOptions(const KVStoreOption* options, std::size_t count, const char* name) {
  return ValueOrThrow(FromPluginOptions(List(options, count, name)));
}

DType ToDType(std::int32_t dtype) {
  if (dtype < KVSTORE_FLOAT32 || dtype > KVSTORE_INT64) {
    Refuse("dtype is ", dtype, ". Give KVSTORE_FLOAT32 or another type's constant.");
  }
  return static_cast<DType>(dtype);
}

Shape Extents(const std::int64_t* first, std::size_t count, const char* name) {
  const std::span extents = List(first, count, name);
  return {extents.begin(), extents.end()};
}

}  // namespace kvstore::c_api

namespace c = kvstore::c_api;

int32_t kvstore_c_api_version() { return KVSTORE_C_API_VERSION; }

const char* kvstore_last_error() {
  return c::LastError::destroyed ? "the cause was not kept, because this thread is exiting."
                                 : c::last_error.message.c_str();
}

void kvstore_set_interrupt_check(int32_t (*interrupted)(void* context), void* context) {
  c::interrupt_check.interrupted = interrupted;
  c::interrupt_check.context = context;
}
