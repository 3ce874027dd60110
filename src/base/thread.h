#pragma once

#include <cstddef>
#include <system_error>
#include <thread>
#include <utility>

// Starts threads so that a refusal becomes an Error that names the limit to raise. Most of the
// library's threads are started here, from any thread.
namespace kvstore {

// The address space that a new thread's stack takes.
std::size_t ThreadStackBytes();

// These two are helpers of StartThread, and throw kResourceExhausted.
void RequireRoomForThread();
[[noreturn]] void ThrowNoThread(const std::system_error& refusal);

// Like the constructor of std::thread, but throws Error.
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
