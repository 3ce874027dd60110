#include "base/resources.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <thread>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/memory.h"

namespace kvstore {
namespace {

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::uint64_t>::max();

std::uint64_t SoftLimit(int resource) {
  rlimit limit = {};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : kUnlimited;
}

// A group is also bound by those above it. In a container, only the top one may be visible.
std::uint64_t LimitOfGroup(const std::string& mount, std::filesystem::path group,
                           const char* file) {
  std::uint64_t least = kUnlimited;
  for (bool top = false; !top; group = group.parent_path()) {
    top = !group.has_relative_path();
    std::uint64_t limit = 0;
    if (std::ifstream(mount / group.relative_path() / file) >> limit)
      least = std::min(least, limit);
  }
  return least;
}

}  // namespace

std::uint64_t UsableMemory(const std::string& root) {
  std::uint64_t least = std::min(PhysicalMemory(), AddressSpaceLimit());
  const std::string mount = root + "/sys/fs/cgroup";
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // "NUMBER:CONTROLLERS:PATH". Version 2 names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    if (fields[1].empty()) least = std::min(least, LimitOfGroup(mount, fields[2], "memory.max"));
    if (fields[1] == "memory")
      least = std::min(least, LimitOfGroup(mount + "/memory", fields[2], "memory.limit_in_bytes"));
  }
  return least;
}

std::uint64_t ResidentBytes() {
  std::uint64_t mapped_pages = 0;
  std::uint64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize();
}

std::size_t DescriptorLimit() { return SoftLimit(RLIMIT_NOFILE); }

std::uint64_t AddressSpaceLimit() { return SoftLimit(RLIMIT_AS); }

int UsableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  // With no quota, it begins with "max".
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(limit >> quota >> period) || period <= 0) return cores;
  return static_cast<int>(std::min<std::int64_t>(cores, (quota + period - 1) / period));
}

}  // namespace kvstore
