#pragma once

#include "absl/functional/function_ref.h"

namespace kvstore {

// Keeps a socket or a memfd from children that this process forks, which would otherwise hold a
// dead peer's memory, or hold this process's connections open after its death. In a child, the
// number then stands for /dev/null, so its owner can still close it there.
//
// This ends by itself when the descriptor is closed. A negative one is ignored. Thread-safe.
void CloseOnFork(int fd);

// The same for a socket that another library may already have closed, so that its number may have
// been reused. `is_ours` is asked about the socket that has the number now.
void CloseOnForkIf(int socket, absl::FunctionRef<bool()> is_ours);

}  // namespace kvstore
