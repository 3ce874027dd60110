#include "base/thread.h"

#include <pthread.h>

#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/address_space.h"
#include "kvstore/error.h"

namespace kvstore {

std::size_t ThreadStackBytes() {
  pthread_attr_t defaults;
  std::size_t bytes = 0;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &bytes);
  pthread_attr_destroy(&defaults);
  return bytes;
}

void RequireRoomForThread() {
  ConserveAddressSpace();
  RequireAddressSpace(ThreadStackBytes(), "start a thread");
}

std::thread StartThread(absl::AnyInvocable<void()> work) {
  RequireRoomForThread();
  try {
    return std::thread(std::move(work));
  } catch (const std::system_error& refusal) {
    // Both limits give the same error number, and another thread may just have taken the room.
    RequireAddressSpace(ThreadStackBytes(), "start a thread");
    throw Error(ErrorCode::kResourceExhausted,
                absl::StrCat("cannot start a thread: ", refusal.what(),
                             ". Raise the limit on threads (ulimit -u)."));
  }
}

}  // namespace kvstore
