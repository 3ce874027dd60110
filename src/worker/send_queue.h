#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <queue>
#include <tuple>
#include <vector>

#include "device/copier.h"
#include "worker/block_spans.h"

// Flow control from one lane to one server: which block goes next, and whether the server's credit
// lets it go. Pipeline has a SendQueue for each server, and uses it on the lane's thread.
namespace kvstore {

// A block whose request can be sent. The greatest goes first.
struct ReadyBlock {
  int priority;
  std::uint32_t index;
  std::uint64_t order;
  KeyQueue* key;

  BlockRef block() const { return {key, index}; }
  bool operator<(const ReadyBlock& other) const {
    return std::tie(priority, other.order, other.index) < std::tie(other.priority, order, index);
  }
};

// The blocks that are being copied from a GPU for one connection, oldest first.
class GpuFetches {
 public:
  struct Fetch {
    ReadyBlock ready;
    Copier::Download download;
  };

  void Start(const ReadyBlock& ready, const BatchWriter& writer, Copier& copier);
  bool empty() const { return fetches_.empty(); }
  std::uint64_t bytes() const { return bytes_; }
  const Fetch& front() const { return fetches_.front(); }
  Fetch Pop();

 private:
  Buffer RoomInBatch(std::size_t size, Copier& copier);

  std::deque<Fetch> fetches_;
  std::uint64_t bytes_ = 0;
  // The unused rest of the message body that small blocks are being fetched into.
  Buffer body_;
};

class SendQueue {
 public:
  struct Connection {
    BatchWriter writer;
    // The server's credit, in bytes.
    std::uint64_t window;
    // The van hands over a reply's body where the server has it, with no copy.
    bool lends;
    // Stands in as the owner of all users' memory that the van is given, so its count of references
    // shows whether the van still holds any.
    std::shared_ptr<void> loan = std::make_shared<char>();
  };
  struct Next {
    BlockRef block;
    // The block's part of the source array, in host memory. Empty if the op sends no whole block.
    Buffer value;
  };

  // The references outlive this.
  SendQueue(Copier& copier, BlockSpans& spans) : copier_(copier), spans_(spans) {}

  void Connect(Connection connection) { connection_ = std::move(connection); }
  // Keeps the blocks that have not been sent. Returns the connection's loan.
  std::shared_ptr<void> Disconnect();
  const std::optional<Connection>& connection() const { return connection_; }

  void Push(const ReadyBlock& ready) { ready_.push(ready); }
  // Appends to `out` all blocks that have not been sent, and forgets them.
  void TakeAll(std::vector<ReadyBlock>& out);
  // Returns nothing if no block can go yet. Otherwise the caller must Send the block. Blocks on a
  // GPU are fetched up to a window ahead of their turn.
  std::optional<Next> Pop();
  void Send(BlockRef block, const RequestRecord& record, const Buffer& payload);
  void Flush() {
    if (connection_) connection_->writer.Flush();
  }

  void ReturnCredit(std::uint64_t bytes) { credit_used_ -= std::min(credit_used_, bytes); }
  void NoteAnswer() { --unanswered_; }
  bool AwaitsServer() const { return !ready_.empty() || unanswered_ > 0; }

 private:
  void AbandonFetches();

  Copier& copier_;
  BlockSpans& spans_;
  std::priority_queue<ReadyBlock> ready_;
  // These four belong to the current connection.
  std::optional<Connection> connection_;
  GpuFetches fetches_;
  std::uint64_t credit_used_ = 0;
  std::uint64_t unanswered_ = 0;
};

}  // namespace kvstore
