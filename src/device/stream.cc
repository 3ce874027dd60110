#include "device/stream.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/memory.h"
#include "base/status.h"
#include "device/copy.h"
#include "device/driver.h"
#include "device/launch_list.h"
#include "device/per_gpu.h"
#include "device/polling.h"

namespace kvstore {
namespace {

Buffer AllocateOnGpu(const Stream& first_user, const Stream& last_user, std::size_t size) {
  std::byte* memory = TheDriver().Allocate(first_user, std::max<std::size_t>(size, 1));
  const auto give_back = [last_user](std::byte* used) {
    // This fails only if the GPU has, which its next call reports.
    Catching([&] { last_user.SubmitCollected(); }).IgnoreError();
    TheDriver().Free(last_user, used);
  };
  return {memory, size, std::shared_ptr<void>(memory, give_back)};
}

}  // namespace

struct Event::Handle {
  explicit Handle(const Stream& stream)
      : device(stream.device), event(TheDriver().Record(stream)) {}
  ~Handle() { TheDriver().DestroyEvent(device, event); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  static inline std::atomic<std::uint64_t> count = 0;

  // The number is taken before the event is recorded, which Precedes relies on.
  const std::uint64_t number = count++;
  const Device device;
  CUevent_st* const event;
  std::atomic<bool> seen_done = false;
};

Stream Stream::Of(Device device, Purpose purpose) {
  if (!device.is_gpu()) return {};
  using Streams = std::array<GpuStream, static_cast<std::size_t>(Purpose::kUpload) + 1>;
  static auto* all = new PerGpu<Streams>;
  const Streams& streams = all->Get(device, [&] {
    Streams made;
    for (std::size_t i = 0; i < made.size(); ++i) {
      made[i] = TheDriver().CreateStream(device, static_cast<Purpose>(i) != Purpose::kCompute);
    }
    return made;
  });
  return {device, streams.at(static_cast<std::size_t>(purpose))};
}

Buffer Stream::Allocate(std::size_t size) const {
  return on_gpu() ? AllocateOnGpu(*this, *this, size) : AllocateBuffer(size);
}

Buffer Stream::Upload(std::span<const Buffer> parts) const {
  std::size_t size = 0;
  for (const Buffer& part : parts) size += part.size;
  const Stream upload = Of(device, Purpose::kUpload);
  Buffer whole = AllocateOnGpu(upload, *this, size);
  Address to = {device, whole.data};
  for (const Buffer& part : parts) {
    CopyBytes(upload, to, {cpu(), part.data}, part.size);
    to = to + part.size;
  }
  // Even if there was nothing to copy, the allocation must not lag behind this stream.
  WaitFor(upload.Record());
  return whole;
}

void Stream::LaunchKernel(std::int64_t n, const Kernel& kernel) const {
  LaunchList* list = LaunchList::Of(*this);
  list != nullptr ? list->Add(n, kernel) : TheDriver().Launch(*this, n, kernel);
}

void Stream::SubmitCollected() const {
  if (LaunchList* list = LaunchList::Of(*this); list != nullptr && list->has_begun_item())
    list->Submit();
}

Event Stream::Record() const {
  SubmitCollected();
  return Event(*this);
}

void Stream::WaitFor(const Event& event) const {
  if (!event.handle_->seen_done) TheDriver().WaitFor(*this, event.handle_->event);
}

bool Stream::Idle() const {
  SubmitCollected();
  return TheDriver().Idle(*this);
}

void Stream::Synchronize() const {
  if (!Idle()) Record().Wait();
}

Event::Event(const Stream& stream) : stream_(stream), handle_(std::make_shared<Handle>(stream)) {}

bool Event::Precedes(const Event& other) const { return handle_->number < other.handle_->number; }

bool Event::Done() const {
  if (!handle_->seen_done && TheDriver().Done(stream_.device, handle_->event)) {
    handle_->seen_done = true;
  }
  return handle_->seen_done;
}

void Event::Wait() const { Wait(ProcessTimeout()); }

// A completion callback may wait here: a GPU's queued work depends on no thread of ours.
void Event::Wait(Duration timeout) const {
  for (Polling polling(timeout, Clock::now()); !Done();) polling.CheckAndPause(stream_.device);
}

}  // namespace kvstore
