#include "gpu/test_device.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "base/memory.h"
#include "glog/logging.h"
#include "gpu/pinned_pages.h"
#include "kvstore/error.h"

namespace kvstore {
namespace {

constexpr std::size_t kLargestAllocation = std::size_t{1} << 30;

// No mapped address has these top bits, and no floating-point value but an unusual NaN.
constexpr int kTagShift = 48;
constexpr std::uintptr_t kFirstTag = 0x7ff1;

std::uintptr_t TagOf(Device device) { return (kFirstTag + device.index()) << kTagShift; }

bool IsOn(Device device, std::uintptr_t address) {
  return address >> kTagShift == TagOf(device) >> kTagShift;
}

// Puts the tag on or takes it off.
std::byte* FlipTag(Device device, const std::byte* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(address) ^ TagOf(device));
}

std::byte* Reach(Device device, const std::byte* address) {
  CHECK(IsOn(device, reinterpret_cast<std::uintptr_t>(address)))
      << "not " << NameOf(device) << "'s";
  return FlipTag(device, address);
}

void TakeTagsOff(Device device, std::span<std::uintptr_t> words) {
  for (std::uintptr_t& word : words) {
    if (IsOn(device, word)) word ^= TagOf(device);
  }
}

class TestStream {
 public:
  TestStream() {
    std::thread([this] { Run(); }).detach();
  }

  void Add(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ++added_;
    has_work_.notify_one();
  }
  std::uint64_t added() const { return added_; }
  bool HasDone(std::uint64_t count) const { return done_ >= count; }
  void WaitUntil(std::uint64_t count) const {
    for (std::uint64_t done = done_; done < count; done = done_) done_.wait(done);
  }

  // Guarded by the driver.
  std::multimap<std::size_t, std::byte*> freed;

 private:
  void Run() {
    std::minstd_rand dice(std::random_device{}());
    for (;;) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [this] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (dice() % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(dice() % 100));
      task();
      ++done_;
      done_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<std::uint64_t> added_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
};

struct TestEvent {
  const TestStream* stream;
  std::uint64_t count;
};

template <typename T>
void MultiplyPlainly(const MatrixProduct& p) {
  const auto* a = reinterpret_cast<const T*>(p.a);
  const auto* b = reinterpret_cast<const T*>(p.b);
  for (int row = 0; row < p.rows; ++row) {
    T* out = reinterpret_cast<T*>(p.out) + row * p.columns;
    std::fill_n(out, p.columns, 0);
    for (int k = 0; k < p.depth; ++k) {
      const T left = p.transpose_a ? a[k * p.rows + row] : a[row * p.depth + k];
      for (int column = 0; column < p.columns; ++column) {
        out[column] += left * (p.transpose_b ? b[column * p.depth + k] : b[k * p.columns + column]);
      }
    }
  }
}

class TestDriver final : public Driver {
 public:
  explicit TestDriver(int gpus) : gpus_(gpus) {}

  absl::StatusOr<int> CountGpus() override { return gpus_; }

  GpuStream CreateStream(Device /*device*/, bool /*urgent*/) override {
    const std::lock_guard lock(mutex_);
    return reinterpret_cast<GpuStream>(&streams_.emplace_back());
  }
  bool Idle(const Stream& stream) override { return Of(stream).HasDone(Of(stream).added()); }

  GpuEvent Record(const Stream& stream) override {
    return reinterpret_cast<GpuEvent>(new TestEvent{&Of(stream), Of(stream).added()});
  }
  void WaitFor(const Stream& stream, GpuEvent event) override {
    Of(stream).Add([point = Of(event)] { point.stream->WaitUntil(point.count); });
  }
  bool Done(Device /*device*/, GpuEvent event) override {
    return Of(event).stream->HasDone(Of(event).count);
  }
  void DestroyEvent(Device /*device*/, GpuEvent event) noexcept override { delete &Of(event); }

  std::byte* Allocate(const Stream& stream, std::size_t size) override {
    if (size > kLargestAllocation) {
      throw Error(ErrorCode::kResourceExhausted, NameOf(stream.device) + " is out of memory");
    }
    TestStream& owner = Of(stream);
    const std::lock_guard lock(mutex_);
    if (const auto reused = owner.freed.extract(size)) return reused.mapped();
    const Buffer memory = AllocateBuffer(size);
    std::memset(memory.data, 0xff, size);
    blocks_.emplace(memory.data, memory);
    return FlipTag(stream.device, memory.data);
  }

  void Free(const Stream& stream, std::byte* memory) noexcept override {
    TestStream& owner = Of(stream);
    const std::lock_guard lock(mutex_);
    const Buffer& block = blocks_.at(Reach(stream.device, memory));
    owner.Add([&block] { std::memset(block.data, 0xff, block.size); });
    owner.freed.emplace(block.size, memory);
  }

  absl::Status Pin(Device /*user*/, std::span<std::byte> memory, bool writable) override {
    return pinned_.Pin(memory, writable);
  }

  void Unpin(Device /*user*/, std::byte* memory) noexcept override {
    std::vector<TestEvent> running;
    {
      const std::lock_guard lock(mutex_);
      for (const TestStream& stream : streams_) running.push_back({&stream, stream.added()});
      for (const auto& [gpu, stream] : default_streams_)
        running.push_back({&stream, stream.added()});
    }
    for (const TestEvent& point : running) point.stream->WaitUntil(point.count);
    pinned_.Unpin(memory);
  }

  bool Holds(Device device, const void* memory) override {
    return IsOn(device, reinterpret_cast<std::uintptr_t>(memory));
  }

  bool MakePeers(Device /*a*/, Device /*b*/) override { return true; }

  void Copy(const Stream& stream, Address to, Address from, std::size_t size) override {
    MemoryCopy copy = {to, from, size};
    const bool by_dma = Resolve(stream, copy);
    Of(stream).Add([copy] { Move(copy); });
    if (!by_dma) Of(stream).WaitUntil(Of(stream).added());
  }

  void CopyAll(const Stream& stream, std::span<const MemoryCopy> copies) override {
    CHECK(stream.handle != nullptr) << "the default stream takes no batch";
    // Backwards, since a batch has no order.
    std::vector<MemoryCopy> all(copies.rbegin(), copies.rend());
    for (MemoryCopy& copy : all) CHECK(Resolve(stream, copy)) << "a batch has unpinned memory";
    Of(stream).Add([all = std::move(all)] { std::ranges::for_each(all, Move); });
  }

  void Launch(const Stream& stream, std::int64_t n, const Kernel& kernel) override {
    std::vector<std::uintptr_t> words(kernel.functor_bytes / sizeof(std::uintptr_t) + 1);
    std::memcpy(words.data(), kernel.functor, kernel.functor_bytes);
    std::span<std::uintptr_t> table;
    if (!kernel.table.empty()) {
      table = {reinterpret_cast<std::uintptr_t*>(Reach(stream.device, kernel.table.data())),
               kernel.table.size() / sizeof(std::uintptr_t)};
    }
    Of(stream).Add([device = stream.device, run = kernel.run_on_host, words = std::move(words),
                    table, n]() mutable {
      TakeTagsOff(device, words);
      TakeTagsOff(device, table);
      run(words.data(), n);
    });
  }

  void Multiply(const Stream& stream, const MatrixProduct& product) override {
    MatrixProduct reached = product;
    reached.a = Reach(stream.device, product.a);
    reached.b = Reach(stream.device, product.b);
    reached.out = Reach(stream.device, product.out);
    Of(stream).Add([reached] {
      reached.dtype == DType::kFloat32 ? MultiplyPlainly<float>(reached)
                                       : MultiplyPlainly<double>(reached);
    });
  }

 private:
  TestStream& Of(const Stream& stream) {
    if (stream.handle != nullptr) return *reinterpret_cast<TestStream*>(stream.handle);
    const std::lock_guard lock(mutex_);
    return default_streams_[stream.device.index()];
  }
  static TestEvent& Of(GpuEvent event) { return *reinterpret_cast<TestEvent*>(event); }

  // Gives the copy the addresses that a stream's thread can use. Returns whether it goes by DMA.
  bool Resolve(const Stream& stream, MemoryCopy& copy) {
    CHECK(copy.to.device == stream.device || copy.from.device == stream.device);
    bool by_dma = true;
    for (Address* side : {&copy.to, &copy.from}) {
      if (side->device.is_gpu()) {
        side->data = Reach(side->device, side->data);
      } else if (std::byte* pinned = pinned_.Reach({side->data, copy.size}, side == &copy.to)) {
        side->data = pinned;
      } else {
        by_dma = false;
      }
    }
    return by_dma;
  }

  static void Move(const MemoryCopy& copy) { std::memcpy(copy.to.data, copy.from.data, copy.size); }

  const int gpus_;
  std::mutex mutex_;
  std::list<TestStream> streams_;
  std::map<int, TestStream> default_streams_;
  std::map<std::byte*, Buffer> blocks_;
  PinnedPages pinned_;
};

}  // namespace

std::unique_ptr<Driver> MakeTestDriver(int gpus) { return std::make_unique<TestDriver>(gpus); }

}  // namespace kvstore
