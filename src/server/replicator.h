#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "server/entry.h"
#include "server/key_directory.h"
#include "server/table_copy.h"

namespace kvstore {

// The primary's side of replication. It sends each change of a block to the shard's followers as a
// log entry, holds the clients' answers until the followers have confirmed it, and fills joining
// copies in the background. Primary and ServerLane call it on the lane's thread.
//
// Waiting for confirmations also fences a deposed primary, with no clock: its successor is one of
// those followers, and sends its newer map before any confirmation.
//
// After a broken connection, a dense block is sent whole in place of its unconfirmed entries. A
// table's partition is too large for that, so its entries are sent again. Each says how many
// changes have followed it, by which a follower recognises an entry that it has already applied.
class Replicator {
 public:
  // Each answer holds the block's value as it was just after its request.
  using Answers = absl::InlinedVector<Answer, 2>;

  Replicator(ShardContext& context, KeyDirectory& directory);

  // Whether a change must be sent anywhere.
  bool HasFollowers(Target target) const;
  // Whether its followers are known to have the block as it is.
  bool IsConfirmed(const Block& block) const {
    return block.unconfirmed == 0 && block.sent_in == generation_;
  }

  // Replicates `entry`, which the block has just applied. Sends the answers once it is confirmed,
  // or refuses them if this server is deposed first. `done` is told which.
  void Commit(Target target, Entry entry, Answers answers,
              std::function<void(bool confirmed)> done = nullptr);

  // How much the followers let a partition's charge grow. Growth is noted before its entry is
  // committed.
  std::int64_t AllowanceFor(Target target, bool small_table) const;
  void NoteGrowth(Target target, std::int64_t bytes);
  void OnAllowance(ServerId from, const proto::Allowance& allowance);

  // Call this after the context's map has changed, and before any block is dropped.
  void OnMap(const JobMap& earlier);
  void OnLinkUp(ServerId server, std::uint64_t window);
  void OnLinkDown(ServerId server);
  absl::Status OnConfirmation(ServerId from, const Batch& batch);
  void Flush();

  bool Awaits(ServerId server) const;
  // Adds the sessions whose answers it holds.
  void AddWaiting(std::set<SessionId>& sessions) const;
  // Whether this lane is in sync under the map: its joining copies are full, and every other server
  // has confirmed all entries from before the map.
  bool settled() const;

 private:
  struct BlockId {
    KeyId key;
    std::uint32_t index;

    bool operator==(const BlockId&) const = default;
  };
  // A committed change, with the answers that wait for its followers' confirmations.
  struct Held {
    BlockId block;
    // What is sent again if the link breaks.
    Entry entry;
    Answers answers;
    std::function<void(bool)> done;
    int awaited = 0;
    bool finished = false;
  };
  // An entry that one follower has yet to confirm.
  struct Unconfirmed {
    // Null for a sync point, which follows a map's last copied block, and for an entry that a newer
    // map has made irrelevant.
    std::shared_ptr<Held> held;
    std::uint32_t ticket = 0;
    // How much of the link's window for filling a joining copy it takes.
    std::uint64_t copy_bytes = 0;
    // For a sync point, the generation of its map. Otherwise 0.
    std::uint32_t generation = 0;
    // The whole block has been sent after it.
    bool superseded = false;
    // How much of the follower's allowance it has used.
    std::int64_t growth = 0;
  };
  struct Link {
    // Only while the link is up.
    std::optional<BatchWriter> writer;
    std::size_t keys_introduced = 0;
    std::shared_ptr<const KeySpec> scratch_introduced;
    std::deque<Unconfirmed> unconfirmed;
    std::uint32_t last_ticket = 0;

    std::deque<BlockId> to_copy;
    // The progress of the first block in `to_copy`, if that is a partition.
    std::optional<TableCopy> table_copy;
    std::uint64_t window = 0;
    std::uint64_t copying = 0;
    // The two fields of proto::Growth, and the values that the follower was last told.
    std::int64_t allowance = 0;
    std::int64_t uncopied = 0;
    std::optional<std::pair<std::int64_t, std::int64_t>> told;
    // Small tables may take the allowance so far below 0.
    std::int64_t overdraft = 0;
    // The growth that the next entry will bring.
    std::int64_t growth = 0;
    // The generations of the last sync point that was sent, and of the last that was confirmed.
    std::uint32_t sync_sent_in = 0;
    std::uint32_t settled_in = 0;
  };

  std::shared_ptr<Held> Hold(Target target);
  void Append(ServerId server, Link& link, Unconfirmed unconfirmed, Target target,
              const Entry& entry);
  Target TargetOf(const Unconfirmed& unconfirmed);
  void OnRefused(ServerId server, Link& link, Unconfirmed refused);
  void WriteState(Link& link, const EntryRecord& record, const Block& block);
  void NoteForTableCopy(Target target, const Entry& entry);
  void IntroduceKeys(ServerId server, Link& link);
  void TellGrowth(ServerId server, Link& link);
  void CopyMore(ServerId server, Link& link);
  // Returns whether the joining copy now lacks only the kState.
  bool CopyMoreRows(ServerId server, Link& link, Target target);
  void Confirm(Unconfirmed& unconfirmed);
  void Finish(Held& held, bool confirmed);
  void ReviewUnconfirmed();
  void PlanCopies(const JobMap& earlier);

  ShardContext& context_;
  KeyDirectory& directory_;
  std::map<ServerId, Link> links_;
  // Rises with each map that this lane adopts.
  std::uint32_t generation_ = 1;
};

proto::StampedSettings ToProto(const StampedSettings& settings);

}  // namespace kvstore
