#pragma once

#include <cstddef>
#include <system_error>
#include <thread>
#include <utility>

namespace kvstore {

// The address space that a new thread's stack takes.
std::size_t ThreadStackBytes();

// StartThread's parts. Both throw kResourceExhausted.
void RequireRoomForThread();
[[noreturn]] void ThrowNoThread(const std::system_error& refusal);

// As std::thread, but a failure is an Error that names the limit in the way.
template <typename Work>
std::thread StartThread(Work&& work) {
  RequireRoomForThread();
  try {
    return std::thread(std::forward<Work>(work));
  } catch (const std::system_error& refusal) {
    ThrowNoThread(refusal);
  }
}

}  // namespace kvstore
