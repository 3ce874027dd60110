#include "device/launch_list.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "device/driver.h"
#include "device/pinned_memory.h"
#include "device/watcher.h"

namespace kvstore {
namespace {

thread_local LaunchList* list_of_this_thread = nullptr;

}  // namespace

LaunchList::LaunchList(const Stream& stream) : stream_(stream) { list_of_this_thread = this; }

LaunchList::~LaunchList() { list_of_this_thread = nullptr; }

LaunchList* LaunchList::Of(const Stream& stream) {
  LaunchList* list = list_of_this_thread;
  return list != nullptr && list->stream_ == stream ? list : nullptr;
}

LaunchList::Step& LaunchList::NextStep() {
  if (next_step_ == steps_.size()) steps_.emplace_back();
  return steps_[next_step_++];
}

void LaunchList::Add(const MemoryCopy& copy) { NextStep().copies.push_back(copy); }

void LaunchList::Add(std::int64_t n, const Kernel& kernel) {
  std::vector<Loops>& all = NextStep().loops;
  auto alike = std::ranges::find(all, kernel.run_on_host,
                                 [](const Loops& loops) { return loops.kernel.run_on_host; });
  if (alike == all.end()) alike = all.insert(alike, {kernel});
  const std::size_t stride = LoopTable::StrideFor(kernel.functor_bytes);
  const std::size_t offset = alike->table.size();
  const LoopTable::Loop loop = {std::ssize(alike->loop_of_tile) * LoopTable::kTile, n};
  alike->table.resize(offset + stride);
  std::memcpy(&alike->table[offset], &loop, sizeof(loop));
  std::memcpy(&alike->table[offset + sizeof(loop)], kernel.functor, kernel.functor_bytes);
  alike->loop_of_tile.resize((loop.first + n + LoopTable::kTile - 1) / LoopTable::kTile,
                             static_cast<std::int32_t>(offset / stride));
}

void LaunchList::Submit() {
  next_step_ = 0;
  for (const Step& step : std::exchange(steps_, {})) {
    for (const Loops& loops : step.loops) Launch(loops);
    if (!step.copies.empty()) TheDriver().CopyAll(stream_, step.copies);
  }
}

void LaunchList::Stop() {
  list_of_this_thread = nullptr;
  Submit();
}

void LaunchList::Launch(const Loops& loops) {
  Kernel kernel = loops.kernel;
  const std::size_t stride = LoopTable::StrideFor(kernel.functor_bytes);
  if (kernel.for_table == nullptr || loops.table.size() == stride) {
    for (std::size_t offset = 0; offset < loops.table.size(); offset += stride) {
      const auto* loop = reinterpret_cast<const LoopTable::Loop*>(&loops.table[offset]);
      kernel.functor = loop + 1;
      TheDriver().Launch(stream_, loop->count, kernel);
    }
    return;
  }
  const std::span tiles = std::as_bytes(std::span(loops.loop_of_tile));
  const Buffer on_host = StagingPool().Take(loops.table.size() + tiles.size());
  std::ranges::copy(tiles, std::ranges::copy(loops.table, on_host.data).out);
  PinnedStart(stream_.device, {on_host.data, on_host.size});
  const Buffer on_gpu = stream_.Allocate(on_host.size);
  TheDriver().Copy(stream_, {stream_.device, on_gpu.data}, {cpu(), on_host.data}, on_host.size);
  KeepForQueuedWork(stream_, on_host.owner);
  const LoopTable table = {on_gpu.data,
                           reinterpret_cast<const std::int32_t*>(on_gpu.data + loops.table.size())};
  Kernel joined = kernel.for_table(table);
  joined.table = {on_gpu.data, loops.table.size()};
  TheDriver().Launch(stream_, std::ssize(loops.loop_of_tile) * LoopTable::kTile, joined);
}

}  // namespace kvstore
