#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Working under `ulimit -v`, which counts every mapping, whether or not it has pages. Without that
// limit, none of this has any effect. Thread-safe.
namespace kvstore {

// What this process may still map, or nothing if it has no limit.
std::optional<std::uint64_t> AddressSpaceLeft();

// Whether `bytes` can be mapped and still leave room for small allocations. libzmq aborts when one
// of those fails.
bool HasAddressSpaceFor(std::uint64_t bytes);
// Throws kResourceExhausted unless so. `action` completes "cannot".
void RequireAddressSpace(std::uint64_t bytes, std::string_view action);

// The end of a message about memory that was refused: sentences that name the limit if there is
// one, and `otherwise` if not. Frees the reserve first, so that the failure can be reported.
std::string MemoryRemedy(std::string_view otherwise = "Free some memory.");

// Whether a message is that of a failed allocation, for where only the text is passed on.
inline bool IsOutOfMemory(std::string_view message) { return message.starts_with("out of memory"); }

// Call it before starting a thread. It keeps malloc from reserving 64 MiB for each thread, and sets
// a few MiB aside for MemoryRemedy.
void ConserveAddressSpace();

}  // namespace kvstore
