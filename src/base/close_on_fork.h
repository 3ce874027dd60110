#pragma once

#include "absl/functional/function_ref.h"

// Keeps sockets and memfds from forked children, which would otherwise hold a dead peer's memory,
// or hold this process's connections open after its death. The vans and the status page call it for
// each descriptor that they open, on any thread.
namespace kvstore {

// In a child, `fd` will refer to /dev/null, so its owner can still close it there. The effect ends
// when the descriptor is closed. A negative `fd` is ignored.
void CloseOnFork(int fd);

// Like CloseOnFork, for a socket that another library may already have closed, so that its number
// may have been reused. `is_ours` checks the socket that currently has the number.
void CloseOnForkIf(int socket, absl::FunctionRef<bool()> is_ours);

}  // namespace kvstore
