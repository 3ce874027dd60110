#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <queue>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/small_queue.h"
#include "device/copier.h"
#include "protocol/batch.h"
#include "protocol/job_map.h"
#include "worker/block_spans.h"
#include "worker/encoder.h"
#include "worker/transfer.h"

namespace kvstore {

// The logic of one lane of a worker or reader, with no I/O and no clock. It takes its own blocks of
// each transfer, and sends them by priority to their primaries, as far as each server's credit
// allows. Used on the lane's thread.
//
// A block has one request out at a time, and takes its key's transfers in order. So a pull sees the
// worker's earlier pushes, a server has one open round per block, and a key's blocks still flow
// independently of each other. A request that is refused, or whose link breaks, is sent again.
//
// A block on a GPU is fetched up to a window ahead of its turn, and again if it is sent again. One
// that is pulled to a GPU counts as answered only when it has landed there.
//
// A push of rows goes to every block, so that all count the same rounds, and a pull only to those
// that it names rows of.
class Pipeline {
 public:
  struct Effects {
    // Only for links that are up.
    std::vector<Outgoing> messages;
    // All that this lane has of them has been answered.
    std::vector<std::shared_ptr<Transfer>> finished;
  };

  // `copier` and `timeline` outlive the pipeline. The former's owner polls it before each Flush.
  Pipeline(std::shared_ptr<const JobMap> map, int lane, std::uint32_t epoch, Copier& copier,
           BufferPool pool = {}, Timeline* timeline = nullptr, const Tuning& tuning = {});

  const JobMap& map() const { return *map_; }
  // Links to the servers that it drops have gone down before.
  void SetMap(std::shared_ptr<const JobMap> map);
  // `window` is the server's credit, in bytes. A van that `lends` hands over the bodies where the
  // server has them.
  void OnLinkUp(ServerId server, std::uint64_t window, bool lends = false);
  void OnLinkDown(ServerId server);

  // It has blocks in this lane.
  void Add(std::shared_ptr<Transfer> transfer);
  // After its flag has been cleared. It may have ended since.
  void Unblock(const Transfer* transfer);
  // The number of the next push of a key, if it has had a transfer here. Drops its residuals.
  void SetSequence(KeyId key, std::uint64_t sequence);

  // Tells the servers not to wait for this worker in this epoch, key by key as their transfers end.
  // Transfers that are added from now on, but for a scratch key's, are held until Resume.
  void SitOut(bool for_good);
  void NextEpoch();
  void Resume();

  // Ignores the answers that it does not await.
  void OnBatch(ServerId server, const Batch& batch);
  // For the replies to pulls: the user's own memory, or the copier's for a GPU.
  Buffer Place(ServerId server, std::string_view header, std::size_t size);

  // Moves all that may be sent into the effects.
  void Flush();
  // The caller empties them.
  Effects& effects() { return effects_; }
  // Flush has requests to send once a van has let go of their memory, of which it gives no sign.
  bool recalling() const { return !recalls_.empty(); }

  // Of the transfers that have begun and not ended.
  std::shared_ptr<void> OwnerOfArrays() const;

  // The most pushes and skips that any key has had.
  std::uint64_t steps() const { return steps_; }

  bool Awaits(ServerId server) const;
  // The label of a key for which it does.
  std::string AwaitedKey(ServerId server) const;

 private:
  struct OpenTransfer {
    std::shared_ptr<Transfer> transfer;
    std::size_t parts_left = 0;
    std::uint32_t epoch = 0;
  };
  // A transfer's part, in its key's queue.
  struct QueuedPart {
    std::list<OpenTransfer>::iterator open;
    const Transfer::Part* part;
    std::uint64_t order;
    std::uint64_t sequence;
    std::uint32_t blocks_left;
    // Its ids and rows are on the CPU, and sorted.
    bool has_rows = false;

    Transfer& transfer() const { return *open->transfer; }
  };
  struct BlockState {
    enum Stage : std::uint8_t {
      kOfAnotherLane,
      kIdle,
      kBlocked,
      kFetchingRows,
      kReady,
      kSent,
      kRecalled,
      kLanding
    };

    // The position in the key's queue of the transfer that the block is at.
    std::uint64_t position = 0;
    Stage stage = kOfAnotherLane;
    // Of a request that has been sent.
    ServerId server = kNoServer;
    std::uint32_t ticket = 0;
    std::uint64_t answer_bytes = 0;
    // A partition's count, as last heard.
    std::uint64_t refusals = 0;
  };
  struct KeyState {
    std::shared_ptr<const KeySpec> spec;
    SmallQueue<QueuedPart> queue;
    std::uint64_t front_position = 0;
    absl::InlinedVector<BlockState, 1> blocks;
    std::uint32_t own_blocks = 0;
    // By block, from the first compressed push on.
    std::vector<Encoder> encoders;
    std::uint64_t next_sequence = 0;

    QueuedPart& At(std::uint32_t block) { return queue[blocks[block].position - front_position]; }
  };
  struct BlockRef {
    KeyState* key;
    std::uint32_t block;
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
  struct Fetching {
    Ready request;
    Copier::Download download;
  };
  struct Landing {
    BlockRef block;
    Copier::Ticket ticket;
  };
  struct Connection {
    BatchWriter writer;
    std::uint64_t window;
    bool lends;
    // Stands in as the owner of the users' memory that the van is given.
    std::shared_ptr<void> loan;
    std::uint64_t credit_used = 0;
    std::uint64_t unanswered = 0;
    // The rest of the body that small blocks from a GPU are being fetched into.
    Buffer small_blocks;
  };
  struct Link {
    std::optional<Connection> connection;
    std::priority_queue<Ready> ready;
    // Taken from `ready`, and not yet sent.
    std::deque<Fetching> fetching;
    std::uint64_t bytes_fetching = 0;

    void AbandonFetches();
  };
  // Requests that were out on a lost connection. If another server answered them while the van
  // could still touch their memory, the user might free it under the van.
  struct Recall {
    std::shared_ptr<void> loan;
    std::vector<BlockRef> blocks;
  };

  KeyState& StateOf(const std::shared_ptr<const KeySpec>& spec);
  void Advance(KeyState& key, std::uint32_t block);
  void Restart(BlockRef block);
  // Returns whether the block can go on.
  bool BeginRows(KeyState& key, std::uint32_t block);
  void Land(KeyState& key, std::uint32_t block, Copier::Ticket ticket);
  void OnLanded(BlockRef block);
  void FetchAhead(Link& link);
  Buffer RoomToFetch(Connection& connection, std::size_t size);
  static void PrefetchSource(const Ready& next);
  bool SendNext(ServerId server, Link& link);
  // `value` is the block's part of the source.
  void Send(ServerId server, Connection& connection, const Ready& request, Buffer value);
  Buffer PayloadOf(KeyState& key, std::uint32_t block, Buffer value);
  KeyState* Awaiting(ServerId server, const Record& reply);
  void PrefetchFor(const Batch& replies);
  void Accept(KeyState& key, const Batch& batch, std::size_t index);
  void FinishBlock(KeyState& key, std::uint32_t block);
  void Retire(KeyState& key);
  void ResendRecalled();
  proto::Control Notice() const;
  void Introduce();
  void TellServers(const proto::Control& message);

  std::shared_ptr<const JobMap> map_;
  const int lane_;
  const Tuning tuning_;
  Copier& copier_;
  BufferPool pool_;
  BlockSpans spans_;
  std::uint64_t steps_ = 0;
  RowTransfer::Scratch scratch_{pool_};
  Effects effects_;
  std::map<ServerId, Link> links_;
  std::vector<Recall> recalls_;
  std::deque<Landing> landings_;
  std::list<OpenTransfer> transfers_;
  absl::flat_hash_map<const Transfer*, std::vector<BlockRef>> blocked_;
  // Unlike a hash table, in an order that a simulation can repeat.
  std::list<KeyState> keys_;
  absl::flat_hash_map<KeyId, std::list<KeyState>::iterator> key_by_id_;
  // The keys that the servers have yet to hear of.
  proto::Control introduction_;
  std::uint64_t next_order_ = 0;
  std::uint32_t last_ticket_ = 0;
  std::uint32_t epoch_;
  enum class Participation {
    kPresent,
    kSittingOut,
    kLeaving
  } participation_ = Participation::kPresent;
  bool holding_ = false;
  std::vector<std::shared_ptr<Transfer>> held_;
  proto::Control release_;
};

}  // namespace kvstore
