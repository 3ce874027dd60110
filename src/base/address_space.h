#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Keeps the process working under `ulimit -v`, which counts every mapping, whether or not it has
// pages. Code that maps memory, starts a thread or reports a failed allocation calls it, on any
// thread. Without that limit, none of this has any effect.
namespace kvstore {

// What this process may still map, or nothing if it has no limit.
std::optional<std::uint64_t> AddressSpaceLeft();

// Whether `bytes` can be mapped and still leave room for small allocations. libzmq aborts when one
// of those fails.
bool HasAddressSpaceFor(std::uint64_t bytes);
// Throws kResourceExhausted, saying "cannot `action`", unless HasAddressSpaceFor(bytes).
void RequireAddressSpace(std::uint64_t bytes, std::string_view action);

// Returns the advice that ends an out-of-memory message: to raise `ulimit -v` if that is set, and
// `otherwise` if not. Frees the emergency reserve first, so that the failure can be reported.
std::string MemoryRemedy(std::string_view otherwise = "Free some memory.");

// Recognises a failed allocation by its message, for callers that get only the text.
inline bool IsOutOfMemory(std::string_view message) { return message.starts_with("out of memory"); }

// Call it before starting a thread. It keeps malloc from reserving 64 MiB for each thread, and sets
// a few MiB aside for MemoryRemedy.
void ConserveAddressSpace();

}  // namespace kvstore
