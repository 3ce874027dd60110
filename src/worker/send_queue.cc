#include "worker/send_queue.h"

#include <utility>

#include "base/prefetch.h"

namespace kvstore {
namespace {

bool SendsWholeBlock(BlockRef block) {
  const Op op = block.op();
  return SendsValue(op) && !NamesRows(op) && block.spec().table() == nullptr;
}

Address SourceOf(BlockRef block) {
  return block.part().memory.sources.front() + block.spec().ByteOffset(block.index);
}

bool SendsFromGpu(BlockRef block) {
  return SendsWholeBlock(block) && block.part().memory.sources.front().device.is_gpu();
}

void PrefetchSource(BlockRef block) {
  if (block.part().rows || block.part().memory.sources.empty()) return;
  PrefetchStart(SourceOf(block).data, block.spec().ByteCount(block.index));
}

}  // namespace

void GpuFetches::Start(const ReadyBlock& ready, const BatchWriter& writer, Copier& copier) {
  const BlockRef block = ready.block();
  const std::size_t size = block.spec().ByteCount(block.index);
  // What a codec reads must share no page with what a van lends, and may withdraw.
  const bool alone =
      size == 0 || writer.TravelsAlone(size) || block.part().compression.codec != Codec::kNone;
  fetches_.push_back({ready, copier.Fetch(SourceOf(block),
                                          alone ? copier.Take(size) : RoomInBatch(size, copier))});
  bytes_ += size;
}

// Small blocks land side by side, so that together they are the body of their batch.
Buffer GpuFetches::RoomInBatch(std::size_t size, Copier& copier) {
  const std::size_t padded = NextPayloadOffset(size);
  if (padded > body_.size) body_ = copier.Take(kFullBatchBytes);
  std::fill(body_.data + size, body_.data + padded, std::byte{0});
  Buffer room = SliceOf(body_, 0, size);
  body_.data += padded;
  body_.size -= padded;
  return room;
}

GpuFetches::Fetch GpuFetches::Pop() {
  Fetch oldest = std::move(fetches_.front());
  fetches_.pop_front();
  bytes_ -= oldest.download.bytes.size;
  return oldest;
}

void SendQueue::AbandonFetches() {
  while (!fetches_.empty()) ready_.push(fetches_.Pop().ready);
}

std::shared_ptr<void> SendQueue::Disconnect() {
  AbandonFetches();
  fetches_ = {};
  credit_used_ = unanswered_ = 0;
  return std::exchange(connection_, std::nullopt)->loan;
}

void SendQueue::TakeAll(std::vector<ReadyBlock>& out) {
  AbandonFetches();
  for (; !ready_.empty(); ready_.pop()) out.push_back(ready_.top());
}

std::optional<SendQueue::Next> SendQueue::Pop() {
  if (!connection_) return std::nullopt;
  for (; !ready_.empty() && fetches_.bytes() < connection_->window &&
         SendsFromGpu(ready_.top().block());
       ready_.pop()) {
    spans_.End(ready_.top().block(), Timeline::Phase::kQueue);
    fetches_.Start(ready_.top(), connection_->writer, copier_);
  }
  // The last block may overshoot the window, so that no block is too large to go.
  if (credit_used_ >= connection_->window) return std::nullopt;
  if (!ready_.empty() && (fetches_.empty() || fetches_.front().ready < ready_.top()) &&
      !SendsFromGpu(ready_.top().block())) {
    const BlockRef block = ready_.top().block();
    Buffer value;
    if (SendsWholeBlock(block)) {
      value = {SourceOf(block).data, block.spec().ByteCount(block.index)};
      // The writer copies a smaller value at once, so the van never sees its memory.
      if (connection_->writer.TravelsAlone(value.size)) value.owner = connection_->loan;
    }
    ready_.pop();
    if (!ready_.empty()) PrefetchSource(ready_.top().block());
    spans_.End(block, Timeline::Phase::kQueue);
    return Next{block, std::move(value)};
  }
  if (fetches_.empty() || !fetches_.front().download.ticket.landed()) return std::nullopt;
  GpuFetches::Fetch fetched = fetches_.Pop();
  return Next{fetched.ready.block(), std::move(fetched.download.bytes)};
}

void SendQueue::Send(BlockRef block, const RequestRecord& record, const Buffer& payload) {
  credit_used_ += CreditFor(record, block.spec());
  ++unanswered_;
  SendsFromGpu(block) && record.codec == Codec::kNone
      ? connection_->writer.AddInPlace(record, payload, block.part().settings)
      : connection_->writer.Add(record, payload, block.part().settings);
}

}  // namespace kvstore
