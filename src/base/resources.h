#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

// What the system allows this process, and what it has taken.

namespace kvstore {

std::uint64_t ResidentBytes();
// `ulimit -n`.
std::size_t DescriptorLimit();
// `ulimit -v`.
std::uint64_t AddressSpaceLimit();
// Those that the process can run on, within its container's quota.
int UsableCores();

}  // namespace kvstore
