// The rules of pinned memory, which a card must share with the test device, and the code that keeps
// to them.

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "base/host_region.h"
#include "device/copier.h"
#include "device/pinned_memory.h"
#include "gpu/helpers.h"
#include "worker/call.h"

namespace kvstore {
namespace {

constexpr std::size_t kPart = std::size_t{1} << 20;

// A file of two parts, and an array of ones on a GPU that is as long.
class PinningRules : public testing::Test {
 protected:
  void SetUp() override {
    if (!Rig::Get().can_pin) GTEST_SKIP() << "nothing can be pinned";
    ASSERT_EQ(ftruncate(file_.get(), 2 * kPart), 0);
    ones_.Wait();
  }
  ~PinningRules() override {
    for (std::byte* memory : pinned_) TheDriver().Unpin(gpu(0), memory);
  }

  std::byte* Map(std::size_t size, int protection = PROT_READ | PROT_WRITE) {
    void* mapped = mmap(nullptr, size, protection, MAP_SHARED, file_.get(), 0);
    mappings_.emplace_back(mapped, [size](void* gone) { munmap(gone, size); });
    return static_cast<std::byte*>(mapped);
  }
  bool Pin(std::byte* memory, std::size_t size, bool writable = true) {
    const bool pinned = TheDriver().Pin(gpu(0), {memory, size}, writable).ok();
    if (pinned) pinned_.push_back(memory);
    return pinned;
  }
  void Download(std::byte* to, std::size_t size) {
    CopyBytes(Stream::Of(gpu(0), Stream::Purpose::kDownload), {cpu(), to},
              ArrayAccess::AddressOf(ones_), size);
  }

  const UniqueFd file_{memfd_create("pinning", MFD_CLOEXEC)};
  const NDArray ones_ = Filled(1, gpu(0), 2 * kPart / sizeof(float));
  std::vector<std::shared_ptr<void>> mappings_;
  std::vector<std::byte*> pinned_;
};

float FloatAt(const std::byte* memory) { return *reinterpret_cast<const float*>(memory); }

TEST_F(PinningRules, AReadOnlyMappingIsPinnedOnlyAsSuch) {
  std::byte* memory = Map(kPart, PROT_READ);
  EXPECT_FALSE(Pin(memory, kPart));
  EXPECT_TRUE(Pin(memory, kPart, /*writable=*/false));
}

TEST_F(PinningRules, ARangePastItsFileOrOverAnotherIsRefused) {
  std::byte* memory = Map(3 * kPart);
  EXPECT_FALSE(Pin(memory, 3 * kPart));
  EXPECT_TRUE(Pin(memory, kPart));
  EXPECT_FALSE(Pin(memory + kPart / 2, kPart));
}

TEST_F(PinningRules, ACopyMayNotLeaveItsRangeEvenForTheNext) {
  std::byte* memory = Map(2 * kPart);
  ASSERT_TRUE(Pin(memory, kPart) && Pin(memory + kPart, kPart));
  EXPECT_THROW(Download(memory, 2 * kPart), Error);
  Download(memory + kPart, kPart);
  EXPECT_EQ(FloatAt(memory + kPart), 1);
}

TEST_F(PinningRules, DmaKeepsToAPageThatHasBeenRemapped) {
  std::byte* memory = Map(kPart);
  const std::byte* peers_view = Map(kPart, PROT_READ);
  ASSERT_TRUE(Pin(memory, kPart));
  ASSERT_EQ(mmap(memory, kPart, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file_.get(), 0),
            memory);
  std::memset(memory, 0, kPart);
  Download(memory, kPart);
  EXPECT_EQ(FloatAt(memory), 0);
  EXPECT_EQ(FloatAt(peers_view), 1);
}

TEST_F(PinningRules, ABlockIsUploadedAcrossTheEndOfARing) {
  std::byte* ring = Map(2 * kPart);
  ASSERT_EQ(
      mmap(ring + kPart, kPart, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_.get(), 0),
      ring + kPart);
  const auto region = HostRegion::Declare({ring, kPart, true, /*mirrored=*/true}, mappings_.back());
  const NDArray values = Noise({kPart / 8}, 1);
  const Buffer block = {ring + 3 * kPart / 4, values.nbytes()};
  std::memcpy(block.data, values.Read<float>().data(), block.size);
  const NDArray target = ones_.Slice(0, values.size());
  Rig::Get().unpinned_bytes = 0;
  Copier copier(std::chrono::seconds(60));
  copier.Wait(copier.Deliver(block, One(ArrayAccess::AddressOf(target)), 0));
  EXPECT_EQ(Rig::Get().unpinned_bytes, 0);
  EXPECT_TRUE(SameBits(target, values));
}

TEST_F(PinningRules, APeersArenaIsPinnedAsFarAsItsFileGoesAndOnWhenThatGrows) {
  std::byte* window = Map(64 * kPart, PROT_READ);
  const auto region = HostRegion::Declare({window, 64 * kPart, false}, mappings_.back());
  region->backed_bytes = 2 * kPart;
  EXPECT_EQ(PinnedStart(gpu(0), {window + kPart, kPart}).size(), kPart);
  ASSERT_EQ(ftruncate(file_.get(), 20 * kPart), 0);
  region->backed_bytes = 20 * kPart;
  EXPECT_EQ(PinnedStart(gpu(0), {window + kPart, 2 * kPart}).size(), kPart);
  EXPECT_EQ(PinnedStart(gpu(0), {window + 2 * kPart, kPart}).size(), kPart);
  EXPECT_EQ(PinnedStart(gpu(0), {window + 19 * kPart, kPart}).size(), kPart);
}

TEST_F(PinningRules, LargeBuffersLeavePinnedRoomForBlocksAndStillWorkBeyondIt) {
  Copier copier(std::chrono::seconds(10), StagingPool(SharedArena::Make()));
  constexpr std::size_t kLarge = std::size_t{32} << 20;
  std::vector<Buffer> hoard(kMostStagingBytes / kLarge);
  for (Buffer& buffer : hoard) buffer = copier.Take(kLarge);
  EXPECT_TRUE(PinnedStart(gpu(0), {hoard.back().data, kLarge}).empty());
  const Buffer block = copier.Take(std::size_t{512} << 10);
  EXPECT_EQ(PinnedStart(gpu(0), {block.data, block.size}).size(), block.size);

  const NDArray source = NDArray::Full({1}, 7, DType::kFloat32, gpu(0));
  source.Wait();
  copier.Wait(
      copier.Fetch(ArrayAccess::AddressOf(source), SliceOf(hoard.back(), 0, sizeof(float))).ticket);
  EXPECT_EQ(*reinterpret_cast<const float*>(hoard.back().data), 7);
}

TEST_F(PinningRules, AStagingBufferThatWasWithdrawnIsNeverWrittenAgain) {
  const std::shared_ptr<SharedArena> arena = SharedArena::Make();
  Copier copier(std::chrono::seconds(60), StagingPool(arena));
  const auto fetch = [&](const NDArray& array) {
    array.Wait();
    Copier::Download download = copier.Fetch(ArrayAccess::AddressOf(array), kPart);
    copier.Wait(download.ticket);
    return download.bytes;
  };
  Buffer lent = fetch(ones_);
  const auto offset = static_cast<off_t>(arena->OffsetOf(lent).value());
  arena->Withdraw(std::exchange(lent, {}));
  EXPECT_EQ(FloatAt(fetch(ones_ * 2).data), 2);
  float seen_by_the_peer = 0;
  ASSERT_EQ(pread(arena->file(), &seen_by_the_peer, sizeof(float), offset), sizeof(float));
  EXPECT_EQ(seen_by_the_peer, 1);
}

}  // namespace
}  // namespace kvstore
