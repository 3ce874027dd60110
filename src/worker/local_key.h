#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/writer.h"
#include "updater/parameter.h"
#include "worker/call.h"
#include "worker/encoder.h"
#include "worker/row_transfer.h"

namespace kvstore {

class LocalKey;

// A call, for after it has returned.
struct LocalTransfer {
  LocalKey* key;
  Op op;
  // If it pushes.
  std::shared_ptr<const Rule> rule;
  Compression compression;
  CallMemory memory;
  std::shared_ptr<ReplySummary> summary;
};

// A key of a store that has no servers. On the CPU it is cut into the same blocks as on servers, so
// that an updater which works here works there. On a GPU they are joined, since a kernel over one
// block would take less time than its launch. Failures throw Error.
class LocalKey {
 public:
  // With no blocks yet. `pool` outlives the key.
  LocalKey(std::shared_ptr<const KeySpec> spec, std::uint64_t rounds, BufferPool& pool)
      : spec_(std::move(spec)), rounds_(rounds), pool_(&pool) {}
  // In order.
  void AddBlock(SavedBlock block);

  const std::shared_ptr<const KeySpec>& spec() const { return spec_; }
  std::uint64_t rounds() const { return rounds_; }
  Device device() const { return stream_.device; }
  // In CPU memory, wherever the key is.
  std::vector<SavedBlock> Blocks() const;

  // If these throw and leave torn() false, they have changed nothing.

  // A transfer on the CPU is Begin, which brings the key back from a GPU, then work on its blocks,
  // which several threads may do at once, and then End.
  void BeginOnCpu(const LocalTransfer& transfer);
  // `gradient` is the block's part of the sole source, on the CPU. Returns the block's value.
  const Buffer& RunBlock(const LocalTransfer& transfer, std::uint32_t block,
                         const Buffer& gradient);
  // Returns how many rows were refused.
  std::uint64_t RunRows(const LocalTransfer& transfer, std::uint32_t block, RowTransfer& rows,
                        RowTransfer::Scratch& scratch);
  std::int64_t CountRows() const;
  void End(const LocalTransfer& transfer);

  // Moves the key to the stream's GPU, and queues the work there. End follows.
  void RunOnGpu(const LocalTransfer& transfer, const Stream& stream);

  // Whether a transfer has failed half done.
  bool torn() const { return torn_; }

 private:
  // Neighbouring blocks with the same history.
  struct Piece {
    std::uint32_t first_block;
    std::uint32_t end_block;
    Parameter parameter;
  };

  // What a server would have been sent.
  Buffer AsReceived(const Compression& compression, std::uint32_t block, const Buffer& gradient);
  void MoveToCpu();
  void MoveTo(const Stream& stream);
  Piece Join(std::uint32_t first_block, std::uint32_t end_block, const Stream& stream) const;
  BlockInfo InfoOf(const Piece& piece) const {
    return {spec_->name(), spec_->shape(), spec_->ElementOffset(piece.first_block)};
  }

  std::shared_ptr<const KeySpec> spec_;
  std::uint64_t rounds_;
  BufferPool* pool_;
  Stream stream_;
  // One of these two is empty.
  std::vector<Piece> pieces_;
  std::vector<Partition> partitions_;
  std::vector<Encoder> encoders_;
  bool torn_ = false;
};

}  // namespace kvstore
