#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

// Reads from the kernel which limits bind this process's memory, and how near it is to each.
// Servers call it to declare and watch their limits; it keeps no state, so any thread may. `root`
// is put before the paths in /proc and /sys, for tests.
namespace kvstore {

struct MemoryGauge {
  enum Kind { kMachine, kControlGroup, kAddressSpace };

  Kind kind = kMachine;
  std::uint64_t limit = 0;
  // An id that all processes under this limit have in common, or 0 if the limit is not shared.
  std::uint64_t group = 0;
  // The bytes that this process uses. Other processes' shared memory that it has mapped counts only
  // as address space.
  std::uint64_t used = 0;
  // What all processes of the group have left, counting caches that the kernel can drop, and the
  // machine's swap.
  std::uint64_t available = std::numeric_limits<std::uint64_t>::max();
};

// Returns the machine's gauge, then each control group's with a lower limit, then `ulimit -v`'s.
std::vector<MemoryGauge> ReadMemoryGauges(const std::string& root = "");

// Whether `ulimit -v` could run out before the memory does, through mappings that take none.
bool AddressesAreScarce();

// Returns an id that is equal for all processes under one running kernel, in any container.
std::uint64_t MachineId(const std::string& root = "");

// Formats a size for a message, such as "12.5 MiB".
std::string FormatMebibytes(std::int64_t bytes);

}  // namespace kvstore
