#include "base/resources.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <thread>

#include "base/unique_fd.h"

namespace kvstore {
namespace {

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::uint64_t>::max();

std::uint64_t SoftLimit(int resource) {
  rlimit limit = {};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : kUnlimited;
}

// Returns a field of /proc/self/statm in bytes. A stream would allocate, and memory may be short.
std::uint64_t StatmBytes(int field) {
  const UniqueFd file(open("/proc/self/statm", O_RDONLY | O_CLOEXEC));
  std::array<char, 64> text = {};
  if (read(file.get(), text.data(), text.size() - 1) <= 0) return 0;
  char* rest = text.data();
  std::uint64_t pages = 0;
  for (int i = 0; i <= field; ++i) pages = std::strtoull(rest, &rest, 10);
  return pages * getpagesize();
}

}  // namespace

std::uint64_t MappedBytes() { return StatmBytes(0); }
std::uint64_t ResidentBytes() { return StatmBytes(1); }

std::size_t DescriptorLimit() { return SoftLimit(RLIMIT_NOFILE); }

std::uint64_t AddressSpaceLimit() { return SoftLimit(RLIMIT_AS); }

int UsableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  // Without a quota the file begins with "max", which fails to parse.
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(limit >> quota >> period) || period <= 0) return cores;
  return static_cast<int>(std::min<std::int64_t>(cores, (quota + period - 1) / period));
}

}  // namespace kvstore
