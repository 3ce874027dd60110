#pragma once

#include <cstddef>
#include <utility>

#include "worker/send_queue.h"

namespace kvstore {

// Converts between the user's arrays and the payloads of a block's request and reply, for whole
// blocks, compressed gradients and rows. Pipeline decides when, and calls it on the lane's thread.
class BlockPayloads {
 public:
  // The references outlive this.
  BlockPayloads(Copier& copier, BufferPool& pool, BlockSpans& spans)
      : copier_(copier), pool_(pool), spans_(spans) {}

  // For an op that names rows, before its request is queued. Returns the block's next stage, and
  // the copy that it must wait for there: kReady, kFetchingRows, or kLanding for a pull that names
  // none of the block's rows and so needs no request.
  std::pair<BlockState::Stage, Copier::Ticket> PrepareRows(BlockRef block);
  // Returns the request's payload. `value` is SendQueue::Next::value.
  Buffer Pack(BlockRef block, Buffer value) {
    const bool as_it_is = !block.part().rows && block.part().compression.codec == Codec::kNone;
    return as_it_is ? std::move(value) : Convert(block, value);
  }
  // Returns where the van should write a body of `size` bytes whose first payload is `reply`'s, or
  // an empty buffer to leave that to the van.
  Buffer Place(BlockRef block, const Record& reply, std::size_t size,
               const SendQueue::Connection& connection);
  // Gives the reply at `index` to the user's arrays and summary. The ticket is for a copy to a GPU.
  Copier::Ticket Unpack(BlockRef block, const Batch& batch, std::size_t index);

 private:
  Buffer Convert(BlockRef block, const Buffer& value);

  Copier& copier_;
  BufferPool& pool_;
  BlockSpans& spans_;
  RowTransfer::Scratch scratch_{pool_};
};

}  // namespace kvstore
