#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <map>
#include <memory>
#include <shared_mutex>

#include "device/driver.h"

namespace kvstore {

// Shows the library four GPUs, whatever the driver behind it has, so that one card exercises the
// paths of several. Only 0 and 1, and 2 and 3, can be peers. It also counts, and injects failures.
class Rig final : public Driver {
 public:
  static constexpr int kGpus = 4;

  static Rig& Install(std::unique_ptr<Driver> driver, bool pinning);
  static Rig& Get() { return static_cast<Rig&>(TheDriver()); }

  Rig(std::unique_ptr<Driver> driver, bool pinning)
      : can_pin(pinning), driver_(std::move(driver)) {}

  absl::StatusOr<int> CountGpus() override;
  GpuStream CreateStream(Device device, bool urgent) override;
  bool Idle(const Stream& stream) override;
  GpuEvent Record(const Stream& stream) override;
  void WaitFor(const Stream& stream, GpuEvent event) override;
  bool Done(Device device, GpuEvent event) override;
  void DestroyEvent(Device device, GpuEvent event) noexcept override;
  std::byte* Allocate(const Stream& stream, std::size_t size) override;
  void Free(const Stream& stream, std::byte* memory) noexcept override;
  absl::Status Pin(Device user, std::span<std::byte> memory, bool writable) override;
  void Unpin(Device user, std::byte* memory) noexcept override;
  bool Holds(Device device, const void* memory) override;
  bool MakePeers(Device a, Device b) override;
  void Copy(const Stream& stream, Address to, Address from, std::size_t size) override;
  void CopyAll(const Stream& stream, std::span<const MemoryCopy> copies) override;
  void Launch(const Stream& stream, std::int64_t n, const Kernel& kernel) override;
  void Multiply(const Stream& stream, const MatrixProduct& product) override;

  // Always works, and is not counted.
  std::byte* PinForTest(std::size_t size);
  bool IsPinned(const void* memory) const;

  const bool can_pin;
  // Otherwise a server's memory cannot be pinned.
  std::atomic<bool> pins_read_only = true;
  // Otherwise no stream counts as idle, and all ordering is by events.
  std::atomic<bool> finds_streams_idle = true;
  // Larger allocations fail.
  std::atomic<std::size_t> allocation_limit = std::numeric_limits<std::size_t>::max();

  // At present.
  std::atomic<std::size_t> pinned_bytes = 0;
  std::atomic<int> refused_pins = 0;
  std::atomic<int> allocations = 0;
  std::atomic<int> events = 0;
  std::atomic<int> recordings = 0;
  std::atomic<int> launches = 0;
  // A batch is one.
  std::atomic<int> copy_calls = 0;
  std::atomic<std::size_t> bytes_between_peers = 0;
  // Copied to or from the host, and the part of that for which it was not pinned.
  std::atomic<std::size_t> host_bytes = 0;
  std::atomic<std::size_t> unpinned_bytes = 0;

 private:
  Device Real(Device device) const {
    return device.is_gpu() ? gpu(device.index() % real_gpus_) : cpu();
  }
  Stream Real(const Stream& stream) const { return {Real(stream.device), stream.handle}; }
  Address Real(const Address& address) const { return {Real(address.device), address.data}; }

  void Count(const MemoryCopy& copy);

  const std::unique_ptr<Driver> driver_;
  mutable std::shared_mutex pins_mutex_;
  std::map<const std::byte*, std::size_t> pins_;
  int real_gpus_ = 0;
};

}  // namespace kvstore
