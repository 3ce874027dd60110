#include "base/memory_limits.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/memory.h"
#include "base/shared_arena.h"
#include "gtest/gtest.h"

namespace kvstore {
namespace {

// On a tree of files like the kernel's.
class MemoryGauges : public testing::Test {
 protected:
  ~MemoryGauges() override { std::filesystem::remove_all(root); }

  void Put(const std::string& path, const char* text) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  }

  const std::string root = testing::TempDir() + "kvstore-groups-" + std::to_string(getpid());
};

TEST_F(MemoryGauges, HaveTheMachineAndWhatItHasLeft) {
  Put("/proc/meminfo", "MemTotal:  900 kB\nHugePages_Total:  0\nMemAvailable:  300 kB\n");
  Put("/proc/self/status", "Name:\tx\nRssAnon:\t  40 kB\nRssFile:\t10 kB\nRssShmem:\t7 kB\n");
  Put("/proc/sys/kernel/random/boot_id", "a-b\n");
  const std::vector<MemoryGauge> gauges = ReadMemoryGauges(root);
  ASSERT_EQ(gauges.size(), 1);
  EXPECT_EQ(gauges[0].limit, PhysicalMemory());
  EXPECT_EQ(gauges[0].available, 300 << 10);
  EXPECT_EQ(gauges[0].used, (50 << 10) + SharedArena::BytesInProcess());
  Put("/proc/sys/kernel/random/boot_id", "a-c\n");
  EXPECT_NE(gauges[0].group, MachineId(root));
}

TEST_F(MemoryGauges, HaveAGroupAndThoseAboveIt) {
  Put("/proc/self/cgroup", "0::/slurm/job:7/step\n");
  Put("/sys/fs/cgroup/slurm/job:7/step/memory.max", "max\n");
  EXPECT_EQ(ReadMemoryGauges(root).size(), 1);
  Put("/sys/fs/cgroup/slurm/job:7/memory.max", "2000\n");
  Put("/sys/fs/cgroup/slurm/memory.max", "3000\n");
  Put("/sys/fs/cgroup/slurm/memory.current", "2900\n");
  Put("/sys/fs/cgroup/slurm/memory.stat", "file 900\nactive_file 20\ninactive_file 3\n");
  const std::vector<MemoryGauge> gauges = ReadMemoryGauges(root);
  ASSERT_EQ(gauges.size(), 3);
  EXPECT_EQ(gauges[1].limit, 2000);
  EXPECT_EQ(gauges[2].limit, 3000);
  EXPECT_EQ(gauges[2].available, 123);
  EXPECT_NE(gauges[1].group, gauges[2].group);
}

TEST_F(MemoryGauges, HaveTheTopGroupInAContainerOfVersionOne) {
  Put("/proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n");
  Put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  EXPECT_EQ(ReadMemoryGauges(root).back().limit, 1000);
}

TEST(BufferPoolTrim, FreesOnlyWhatHasLainIdle) {
  constexpr std::size_t kBytes = 1 << 20;
  const std::uint64_t before = SharedArena::BytesInProcess();
  BufferPool pool(SharedArena::Make());
  const Buffer held = pool.Take(kBytes);
  held.data[0] = std::byte{7};
  {
    const std::array passing = {pool.Take(kBytes), pool.Take(kBytes)};
  }
  pool.Trim(BufferPool::Idle::kSinceLastTrim);
  EXPECT_EQ(SharedArena::BytesInProcess() - before, 3 * kBytes);
  pool.Take(kBytes);
  pool.Trim(BufferPool::Idle::kSinceLastTrim);
  EXPECT_EQ(SharedArena::BytesInProcess() - before, 2 * kBytes);
  pool.Trim(BufferPool::Idle::kNow);
  EXPECT_EQ(SharedArena::BytesInProcess() - before, kBytes);
  EXPECT_EQ(held.data[0], std::byte{7});
}

}  // namespace
}  // namespace kvstore
