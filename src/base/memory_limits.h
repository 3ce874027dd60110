#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

// Reads from the kernel which limits bind this process's memory, and how near it is to each. In all
// these functions, `root` is put before the paths in /proc and /sys.
namespace kvstore {

struct MemoryGauge {
  enum Kind { kMachine, kControlGroup, kAddressSpace };

  Kind kind = kMachine;
  std::uint64_t limit = 0;
  // The same for all processes that share the limit, and 0 if it is this process's alone.
  std::uint64_t group = 0;
  // By this process. Other processes' shared memory that it has mapped is theirs, except as address
  // space.
  std::uint64_t used = 0;
  // What all processes of the group have left, counting caches that the kernel can drop, and the
  // machine's swap.
  std::uint64_t available = std::numeric_limits<std::uint64_t>::max();
};

// The machine first, then each control group that has a lower limit, then `ulimit -v` if it is set.
std::vector<MemoryGauge> ReadMemoryGauges(const std::string& root = "");

// Whether `ulimit -v` could run out before the memory does, through mappings that take none.
bool AddressesAreScarce();

// The same for all processes under one running kernel, whatever container they are in.
std::uint64_t MachineId(const std::string& root = "");

// "12.5 MiB".
std::string FormatMebibytes(std::int64_t bytes);

}  // namespace kvstore
