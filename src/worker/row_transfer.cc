#include "worker/row_transfer.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kvstore/error.h"
#include "updater/row_copy.h"

namespace kvstore {
namespace {

// Some twenty microseconds of sorting.
constexpr std::size_t kFewestIdsInAChunk = 8192;

// The number of ids differs at every step, and the pool keeps pinned buffers of each size.
Buffer Staging(std::size_t bytes, Copier& copier) {
  return SliceOf(copier.Take(std::bit_ceil(bytes)), 0, bytes);
}

Buffer OnCpu(Address array, std::size_t bytes, Copier& copier) {
  if (!array.device.is_gpu()) return {array.data, bytes};
  return copier.Fetch(array, Staging(bytes, copier)).bytes;
}

}  // namespace

RowTransfer::RowTransfer(const KeySpec& key, const CallMemory& memory, int threads)
    : key_(key),
      memory_(memory),
      chunks_(std::clamp<std::size_t>(memory.num_ids / kFewestIdsInAChunk, 1, threads)),
      blocks_left_(key.num_blocks()) {}

Copier::Ticket RowTransfer::Fetch(Copier& copier, BufferPool& pool) {
  if (const std::lock_guard lock(fetch_mutex_); !fetch_began_) {
    const std::size_t bytes = memory_.num_ids * key_.row_bytes();
    ids_ = OnCpu(memory_.ids, memory_.num_ids * SizeOf(memory_.id_type), copier);
    for (const Address& source : memory_.sources) gradients_ = OnCpu(source, bytes, copier);
    for (const Address& target : memory_.targets)
      output_ = target.device.is_gpu() ? Staging(bytes, copier) : Buffer{target.data, bytes};
    copier.Submit();
    routes_ = pool.Take(memory_.num_ids * sizeof(Route));
    block_of_id_ = pool.Take(memory_.num_ids * sizeof(std::uint32_t));
    ends_.resize(std::size_t{chunks_} * key_.num_blocks());
    fetch_began_ = true;
  }
  Copier::Ticket fetched;
  if (memory_.ids.device.is_gpu()) fetched = copier.FollowFetches(memory_.ids.device);
  for (const Address& source : memory_.sources) {
    if (source.device.is_gpu()) fetched = copier.FollowFetches(source.device);
  }
  return fetched;
}

template <typename Id>
void RowTransfer::SortChunk(std::uint32_t chunk) {
  const auto* ids = reinterpret_cast<const Id*>(ids_.data);
  auto* blocks = reinterpret_cast<std::uint32_t*>(block_of_id_.data);
  const auto begin = static_cast<std::uint32_t>(StartOf(chunk));
  const auto end = static_cast<std::uint32_t>(StartOf(chunk + 1));
  const std::span next(&ends_[std::size_t{chunk} * key_.num_blocks()], key_.num_blocks());
  for (std::uint32_t i = begin; i < end; ++i) {
    const std::int64_t id = ids[i];
    if (!key_.HasRow(id)) return has_bad_id_.store(true);
    ++next[blocks[i] = key_.BlockOfRow(id)];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), begin);
  auto* routes = reinterpret_cast<Route*>(routes_.data);
  for (std::uint32_t i = begin; i < end; ++i) routes[next[blocks[i]]++] = {ids[i], i};
}

void RowTransfer::Sort() {
  while (chunks_begun_ < chunks_) {
    const std::uint32_t chunk = chunks_begun_++;
    if (chunk >= chunks_) break;
    memory_.id_type == DType::kInt32 ? SortChunk<std::int32_t>(chunk)
                                     : SortChunk<std::int64_t>(chunk);
    if (++chunks_sorted_ == chunks_) chunks_sorted_.notify_all();
  }
  for (std::uint32_t sorted = chunks_sorted_; sorted < chunks_; sorted = chunks_sorted_)
    chunks_sorted_.wait(sorted);
  if (!has_bad_id_) return;
  throw Error(ErrorCode::kInvalidArgument,
              key_.Label() +
                  ": a transfer's ids have changed since the call. Leave wrapped "
                  "memory alone until its future has resolved.");
}

std::span<RowTransfer::Route> RowTransfer::RoutesOf(std::uint32_t chunk,
                                                    std::uint32_t block) const {
  auto* routes = reinterpret_cast<Route*>(routes_.data);
  const std::size_t index = std::size_t{chunk} * key_.num_blocks() + block;
  return {routes + (index == 0 ? 0 : ends_[index - 1]), routes + ends_[index]};
}

std::size_t RowTransfer::CountRoutes(std::uint32_t block) const {
  std::size_t count = 0;
  for (std::uint32_t chunk = 0; chunk < chunks_; ++chunk) count += RoutesOf(chunk, block).size();
  return count;
}

bool RowTransfer::NamesRowsOf(std::uint32_t block) const { return CountRoutes(block) > 0; }

Buffer RowTransfer::PackPush(std::uint32_t block, Codec codec, Scratch& scratch) const {
  RowSum& sum = scratch.sum;
  sum.Reset(key_, CountRoutes(block));
  const std::size_t bytes = key_.row_bytes();
  for (std::uint32_t chunk = 0; chunk < chunks_; ++chunk) {
    for (const Route& route : RoutesOf(chunk, block))
      sum.Add(route.id, gradients_.data + route.position * bytes, key_.dtype());
  }
  return sum.Pack(WireTypeOf(key_, codec), scratch.pool);
}

Buffer RowTransfer::PackPull(std::uint32_t block, Scratch& scratch) {
  DistinctIds& distinct = scratch.distinct;
  distinct.Reset(CountRoutes(block));
  for (std::uint32_t chunk = 0; chunk < chunks_; ++chunk) {
    for (Route& route : RoutesOf(chunk, block)) route.number = distinct.Add(route.id);
  }
  const std::span ids = std::as_bytes(distinct.ids());
  Buffer payload = scratch.pool.Take(ids.size());
  std::ranges::copy(ids, payload.data);
  return payload;
}

void RowTransfer::Unpack(std::uint32_t block, const std::byte* rows) const {
  const std::size_t bytes = key_.row_bytes();
  for (std::uint32_t chunk = 0; chunk < chunks_; ++chunk) {
    const std::span<const Route> routes = RoutesOf(chunk, block);
    const auto place_of = [&](std::size_t i) { return output_.data + routes[i].position * bytes; };
    for (std::size_t i = 0; i < routes.size(); ++i) {
      if (i + kPrefetchDistance < routes.size())
        PrefetchRow(place_of(i + kPrefetchDistance), bytes);
      CopyRow(place_of(i), rows + routes[i].number * bytes, bytes);
    }
  }
}

Copier::Ticket RowTransfer::EndBlock(Copier& copier) {
  return --blocks_left_ > 0 ? Copier::Ticket() : copier.Deliver(output_, memory_.targets, 0);
}

}  // namespace kvstore
