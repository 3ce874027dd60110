// Runs the GPU tests on the test device, or with --cuda on a real GPU. --no-pinning makes every
// attempt to pin host memory fail. --events-only makes the library order all its work by events,
// for a checker that does not count a query of a stream as ordering.

#include <cstdlib>
#include <iostream>
#include <set>
#include <string>

#include "base/status.h"
#include "gmock/gmock.h"
#include "gpu/rig.h"
#include "gpu/test_device.h"

int main(int argc, char** argv) {
  using kvstore::Rig;
  constexpr int kSkipped = 77;
  testing::InitGoogleMock(&argc, argv);
  std::set<std::string> flags(argv + 1, argv + argc);
  const bool cuda = flags.erase("--cuda") > 0;
  const bool pinning = flags.erase("--no-pinning") == 0;
  const bool events_only = flags.erase("--events-only") > 0;
  if (!flags.empty()) {
    std::cerr << "unknown argument " << *flags.begin()
              << ". Give --cuda, --no-pinning, --events-only or gtest's.\n";
    return 2;
  }

  // Loading a kernel at its first launch would wait for a Gate, and so would a stream that shares a
  // hardware queue with the gate's.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  auto driver = cuda ? kvstore::MakeCudaDriver() : kvstore::MakeTestDriver(Rig::kGpus);
  if (driver) Rig::Install(std::move(driver), pinning).finds_streams_idle = !events_only;
  if (const absl::Status found = kvstore::Catching([] { kvstore::gpu(0); }); !found.ok()) {
    std::cout << "SKIPPED: " << found.message() << '\n';
    return kSkipped;
  }
  std::cout << "Testing on " << (cuda ? "CUDA" : "the test device, which is not a GPU") << '\n';
  return RUN_ALL_TESTS();
}
