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

// A primary's side of replication. It sends each change of a block to the shard's followers, holds
// the clients' answers until they have confirmed it, and fills joining copies in the background.
//
// That also fences a deposed primary, with no clock: its successor is one of those followers, and
// sends its newer map before any confirmation.
//
// An entry that may have been lost is replaced by the whole block. A partition is too large for
// that, so its entries are kept and sent again. They then say how far the block's mark has moved
// on, which lets a follower tell those that it has had.
class Replicator {
 public:
  // Each has the block as it was right after its request.
  using Answers = absl::InlinedVector<Answer, 2>;

  Replicator(ShardContext& context, KeyDirectory& directory);

  // Whether a change must be sent anywhere.
  bool HasFollowers(Target target) const;
  // Whether its followers are known to have the block as it is.
  bool IsConfirmed(const Block& block) const {
    return block.unconfirmed == 0 && block.sent_in == generation_;
  }

  // The entry leads to the block as it is. Sends the answers once it is confirmed, or refuses them
  // if this server is deposed first. `done` is told which.
  void Commit(Target target, Entry entry, Answers answers,
              std::function<void(bool confirmed)> done = nullptr);

  // How much the followers let a partition's charge grow. Growth is noted before its entry is
  // committed.
  std::int64_t AllowanceFor(Target target, bool small_table) const;
  void NoteGrowth(Target target, std::int64_t bytes);
  void OnAllowance(ServerId from, const proto::Allowance& allowance);

  // After the context's map has changed, and before any block is dropped.
  void OnMap(const JobMap& earlier);
  void OnLinkUp(ServerId server, std::uint64_t window);
  void OnLinkDown(ServerId server);
  absl::Status OnConfirmation(ServerId from, const Batch& batch);
  void Flush();

  bool Awaits(ServerId server) const;
  // Adds the sessions whose answers it holds.
  void AddWaiting(std::set<SessionId>& sessions) const;
  // Under this map, the joining copies are filled and every other server has confirmed all that was
  // sent before it.
  bool settled() const;

 private:
  struct BlockId {
    KeyId key;
    std::uint32_t index;

    bool operator==(const BlockId&) const = default;
  };
  struct Held {
    BlockId block;
    // What is sent again if the link breaks.
    Entry entry;
    Answers answers;
    std::function<void(bool)> done;
    int awaited = 0;
    bool finished = false;
  };
  struct Unconfirmed {
    // Null for the mark that ends a map's copying, and for an entry that no longer matters.
    std::shared_ptr<Held> held;
    std::uint32_t ticket = 0;
    // Taken from the window for filling.
    std::uint64_t copy_bytes = 0;
    // Of such a mark.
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
    // Of the first of those.
    std::optional<TableCopy> table_copy;
    std::uint64_t window = 0;
    std::uint64_t copying = 0;
    // As in proto::Growth, and what the follower was last told of them.
    std::int64_t allowance = 0;
    std::int64_t uncopied = 0;
    std::optional<std::pair<std::int64_t, std::int64_t>> told;
    // Small tables may take the allowance so far below 0.
    std::int64_t overdraft = 0;
    // Noted for the next entry.
    std::int64_t growth = 0;
    std::uint32_t marked_in = 0;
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
  // Counts the maps.
  std::uint32_t generation_ = 1;
};

proto::StampedSettings ToProto(const StampedSettings& settings);

}  // namespace kvstore
