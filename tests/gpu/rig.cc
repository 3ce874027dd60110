#include "gpu/rig.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

#include "base/shared_arena.h"
#include "base/status.h"
#include "glog/logging.h"

namespace kvstore {
namespace {

bool MayBePeers(Device a, Device b) { return a.index() / 2 == b.index() / 2; }

}  // namespace

Rig& Rig::Install(std::unique_ptr<Driver> driver, bool pinning) {
  InstallDriver(std::make_unique<Rig>(std::move(driver), pinning));
  return Get();
}

absl::StatusOr<int> Rig::CountGpus() {
  const absl::StatusOr<int> count = driver_->CountGpus();
  KV_RETURN_IF_ERROR(count.status());
  real_gpus_ = *count;
  return kGpus;
}

GpuStream Rig::CreateStream(Device device, bool urgent) {
  return driver_->CreateStream(Real(device), urgent);
}

bool Rig::Idle(const Stream& stream) { return finds_streams_idle && driver_->Idle(Real(stream)); }

GpuEvent Rig::Record(const Stream& stream) {
  ++events;
  ++recordings;
  return driver_->Record(Real(stream));
}

void Rig::WaitFor(const Stream& stream, GpuEvent event) { driver_->WaitFor(Real(stream), event); }

bool Rig::Done(Device device, GpuEvent event) { return driver_->Done(Real(device), event); }

void Rig::DestroyEvent(Device device, GpuEvent event) noexcept {
  driver_->DestroyEvent(Real(device), event);
  --events;
}

std::byte* Rig::Allocate(const Stream& stream, std::size_t size) {
  // More than any GPU has, so that the error is the driver's own.
  std::byte* memory =
      driver_->Allocate(Real(stream), size > allocation_limit ? std::size_t{1} << 42 : size);
  ++allocations;
  return memory;
}

void Rig::Free(const Stream& stream, std::byte* memory) noexcept {
  driver_->Free(Real(stream), memory);
  --allocations;
}

absl::Status Rig::Pin(Device user, std::span<std::byte> memory, bool writable) {
  if (!can_pin || (!writable && !pins_read_only))
    return absl::ResourceExhaustedError("the test forbids it");
  const absl::Status pinned = driver_->Pin(Real(user), memory, writable);
  refused_pins += pinned.ok() ? 0 : 1;
  KV_RETURN_IF_ERROR(pinned);
  pinned_bytes += memory.size();
  const std::lock_guard lock(pins_mutex_);
  pins_[memory.data()] = memory.size();
  return absl::OkStatus();
}

void Rig::Unpin(Device user, std::byte* memory) noexcept {
  driver_->Unpin(Real(user), memory);
  const std::lock_guard lock(pins_mutex_);
  pinned_bytes -= pins_.extract(memory).mapped();
}

std::byte* Rig::PinForTest(std::size_t size) {
  static auto* const arena = new std::shared_ptr(SharedArena::Make());
  size = std::max(size, SharedArena::kSmallestShared);
  std::byte* memory = (*arena)->Allocate(size);
  ThrowIfError(driver_->Pin(gpu(0), {memory, size}, /*writable=*/true));
  return memory;
}

bool Rig::IsPinned(const void* memory) const {
  const auto* address = static_cast<const std::byte*>(memory);
  const std::shared_lock lock(pins_mutex_);
  const auto after = pins_.upper_bound(address);
  return after != pins_.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

bool Rig::Holds(Device device, const void* memory) { return driver_->Holds(Real(device), memory); }

bool Rig::MakePeers(Device a, Device b) {
  return MayBePeers(a, b) && (Real(a) == Real(b) || driver_->MakePeers(Real(a), Real(b)));
}

void Rig::Count(const MemoryCopy& copy) {
  const auto [to, from, size] = copy;
  if (!to.device.is_gpu() || !from.device.is_gpu()) {
    host_bytes += size;
    if (!IsPinned(to.device.is_gpu() ? from.data : to.data)) unpinned_bytes += size;
  } else if (to.device != from.device) {
    CHECK(MayBePeers(to.device, from.device));
    bytes_between_peers += size;
  }
}

void Rig::Copy(const Stream& stream, Address to, Address from, std::size_t size) {
  ++copy_calls;
  Count({to, from, size});
  driver_->Copy(Real(stream), Real(to), Real(from), size);
}

void Rig::CopyAll(const Stream& stream, std::span<const MemoryCopy> copies) {
  ++copy_calls;
  std::vector<MemoryCopy> real;
  for (const MemoryCopy& copy : copies) {
    Count(copy);
    real.push_back({Real(copy.to), Real(copy.from), copy.size});
  }
  driver_->CopyAll(Real(stream), real);
}

void Rig::Launch(const Stream& stream, std::int64_t n, const Kernel& kernel) {
  ++launches;
  driver_->Launch(Real(stream), n, kernel);
}

void Rig::Multiply(const Stream& stream, const MatrixProduct& product) {
  driver_->Multiply(Real(stream), product);
}

}  // namespace kvstore
