#pragma once

#include <cstddef>
#include <thread>

#include "absl/functional/any_invocable.h"

// Starts threads so that a refusal becomes an Error that names the limit to raise. Most of the
// library's threads are started here, from any thread.
namespace kvstore {

// The address space that a new thread's stack takes.
std::size_t ThreadStackBytes();

// Throws kResourceExhausted if the address space has no room for another stack.
void RequireRoomForThread();

// Like the constructor of std::thread, but throws kResourceExhausted.
std::thread StartThread(absl::AnyInvocable<void()> work);

}  // namespace kvstore
