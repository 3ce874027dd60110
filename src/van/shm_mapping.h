#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

// Maps the memory that the shm van shares with a peer; any van's thread may call it. A forked child
// gets none of it, since it would keep a dead peer's pages. Under `ulimit -v` these mappings get
// only a small part of the limit: the data needs the rest, and a connection can do without them.
namespace kvstore {

// Maps `prefix` bytes at `offset`, and then the next `mirrored` bytes twice in a row. The result
// owns the mapping. Throws Error.
std::shared_ptr<void> MapRingMemory(int file, std::uint64_t offset, std::size_t prefix,
                                    std::size_t mirrored);

// Maps part of a peer's arena, read-only. Returns null if there is no room for it.
std::shared_ptr<void> MapArenaWindow(int file, std::uint64_t offset, std::size_t size);

}  // namespace kvstore
