#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <queue>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "base/completion.h"
#include "protocol/batch.h"
#include "protocol/control.h"
#include "protocol/placement.h"

namespace kvstore {

// A call on one key, from when it is made until every block has been answered.
struct Transfer {
  std::shared_ptr<const KeySpec> key;
  Op op = Op::kPull;
  Buffer source;
  Buffer target;
  std::shared_ptr<const WireSettings> settings;
  int priority = 0;
  std::shared_ptr<Completion> done;
  // Another transfer still uses one of the arrays. See Pipeline::Unblock.
  bool blocked = false;

  // Filled in by the pipeline.
  std::uint64_t order = 0;
  std::uint64_t round = 0;
  std::uint32_t blocks_left = 0;
};

// A worker's logic, with no I/O and no clock. It cuts transfers into blocks and sends them by
// priority, as far as each server's credit allows.
//
// A block has one request out at a time, and takes its key's transfers in order. So a pull sees the
// worker's earlier pushes, a server has one open round per block, and a key's blocks still flow
// independently of each other.
class Pipeline {
 public:
  struct Effects {
    // Addressed by server rank.
    std::vector<Outgoing> messages;
    std::vector<std::shared_ptr<Completion>> finished;
  };

  // `windows` is each server's credit, in bytes.
  Pipeline(ShardMap map, const std::vector<std::uint64_t>& windows);

  void Add(std::shared_ptr<Transfer> transfer);
  void Unblock(Transfer& transfer);

  // Tells the servers not to wait for this worker, key by key as their transfers end. Transfers
  // that are added from now on are held until Resume, which starts the next epoch.
  void SitOut(bool for_good);
  void Resume();

  // A status that is not OK says why the batch was dropped, whole and with no effect.
  absl::Status OnBatch(int server, const Batch& batch);
  // The user's own memory, for the reply to a pull.
  Buffer Place(int server, std::string_view header, std::size_t size);

  // Moves all that may be sent into the effects.
  void Flush();
  // The caller empties them.
  Effects& effects() { return effects_; }

  bool Awaits(int server) const { return links_[server].unanswered > 0; }
  // The label of a key for which it does.
  std::string AwaitedKey(int server);

 private:
  struct BlockState {
    // The position in the key's queue of the transfer that the block is at.
    std::uint64_t position = 0;
    enum : std::uint8_t { kIdle, kReady, kSent } stage = kIdle;
  };
  struct KeyState {
    std::deque<std::shared_ptr<Transfer>> queue;
    std::uint64_t front_position = 0;
    std::vector<BlockState> blocks;
    std::uint32_t epoch = 0;
    std::uint64_t next_round = 0;

    Transfer& At(std::uint32_t block) { return *queue[blocks[block].position - front_position]; }
  };
  struct Ready {
    int priority;
    std::uint32_t block;
    std::uint64_t order;
    KeyState* key;

    // What is greatest goes first.
    bool operator<(const Ready& other) const {
      return std::tie(priority, other.order, other.block) < std::tie(other.priority, order, block);
    }
  };
  struct Link {
    BatchWriter writer;
    std::uint64_t window;
    std::uint64_t credit_used = 0;
    std::priority_queue<Ready> ready;
    std::uint64_t unanswered = 0;
  };

  void Advance(KeyState& key, std::uint32_t block);
  bool SendNext(Link& link);
  KeyState* Awaiting(int server, const Record& reply);
  void Retire(KeyState& key);
  void TellServers(const proto::Control& message);

  ShardMap map_;
  BufferPool pool_;
  Effects effects_;
  std::vector<Link> links_;
  // Stable addresses, for Ready.
  std::unordered_map<KeyId, KeyState> keys_;
  std::uint64_t next_order_ = 0;
  std::uint32_t epoch_ = 0;
  bool sitting_out_ = false;
  std::vector<std::shared_ptr<Transfer>> held_;
  proto::Control release_;
};

}  // namespace kvstore
