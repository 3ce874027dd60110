#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

// Maps the memory that this process shares with a peer. A forked child gets none of it, since it
// would keep a dead peer's pages. Under `ulimit -v` these mappings get only a small part of the
// limit, because the data needs the rest and a connection can do without them.
namespace kvstore {

// Maps `prefix` bytes at `offset`, and then the next `mirrored` bytes twice in a row. The result
// owns the mapping. Throws Error.
std::shared_ptr<void> MapRingMemory(int file, std::uint64_t offset, std::size_t prefix,
                                    std::size_t mirrored);

// Read-only. Null if there is no room for it.
std::shared_ptr<void> MapArenaWindow(int file, std::uint64_t offset, std::size_t size);

}  // namespace kvstore
