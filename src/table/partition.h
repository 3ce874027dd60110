#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/memory.h"
#include "protocol/key_spec.h"
#include "table/record_store.h"
#include "updater/row_tile.h"

// One block of an embedding table: the rows whose ids hash to it, with their optimizer's state. A
// server's lane or the local store owns each partition, and one thread at a time uses it. A
// checkpoint reads a snapshot on another thread.
namespace kvstore {

// The optimizer state that follows the head and the value in a row's record, in the table's type.
struct RowLayout {
  // The optimizer that made the state, or "" if none has run.
  std::string rule;
  // The elements in each slot: dim, 1 for a row-wise optimizer, or 0 if it is unused.
  std::vector<std::int64_t> state_widths;

  // Whether the layout is possible for `table`. Check one that comes from a file or a peer.
  bool Fits(const KeySpec& table) const;
  bool operator==(const RowLayout&) const = default;
};

inline bool IsExpired(const TableOptions& table, std::uint64_t clock, RecordHead head) {
  return table.max_age != 0 && clock - head.stamp >= static_cast<std::uint64_t>(table.max_age);
}

// A copy of a Partition is a snapshot, which costs nothing unless one of the two is changed while
// both live. Running out of memory throws.
class Partition {
 public:
  // A candidate is an id that has yet to be admitted. Its head is followed by a uint32 count.
  enum Kind { kRows, kCandidates };
  static constexpr std::array kKinds = {kRows, kCandidates};

  struct Counters {
    // The number of updates in all, and since the optimizer last changed.
    std::uint64_t clock = 0;
    std::int64_t step = 0;
    // The clock when state was last added. A row with no later stamp has not used that state.
    std::uint64_t state_since = 0;
    // How many ids were refused for lack of room.
    std::uint64_t refusals = 0;
    // For each Kind, the record at which the search for expired records resumes.
    std::array<std::uint64_t, 2> sweep = {};
  };

  // What an update has overwritten.
  struct Changes {
    Counters counters;
    std::array<RecordStore::UndoLog, 2> before;
    // If the update changed the layout, the whole partition as it was before.
    std::shared_ptr<const Partition> replaced;
  };

  // The limit that the server's memory puts on an update, apart from the table's max_bytes.
  struct Ceiling {
    // The highest Cost() allowed.
    std::size_t bytes = std::numeric_limits<std::size_t>::max();
    // The update sets this if it refused ids, or evicted rows, to stay under `bytes`.
    bool reached = false;
  };

  explicit Partition(std::shared_ptr<const KeySpec> table, RowLayout layout = {});

  const KeySpec& spec() const { return *spec_; }
  const RowLayout& layout() const { return layout_; }
  const Counters& counters() const { return counters_; }
  Counters& counters() { return counters_; }
  // The store may still hold expired records.
  const RecordStore& records(Kind kind) const { return *stores_[kind]; }
  RecordStore& MutableRecords(Kind kind);
  // The records' memory, which stays as it is while the buffer is held.
  Buffer Bytes(Kind kind) const;

  // The bytes of its records and their index, as max_bytes counts them.
  std::size_t Cost() const {
    return records(kRows).size() * records(kRows).CostOfRecord() +
           records(kCandidates).size() * records(kCandidates).CostOfRecord();
  }
  // Returns Cost() as it will be once `rule` has rewritten the rows for its own state, or nothing
  // if the rule needs no rewrite.
  std::optional<std::size_t> CostIfRewrittenFor(const Rule& rule) const;

  bool HasExpired(RecordHead head) const {
    return IsExpired(*spec_->table(), counters_.clock, head);
  }
  // Counts the rows that have not expired. With a max_age, this looks at every row.
  std::int64_t CountRows() const;
  // Returns a row for each id, side by side.
  Buffer Read(std::span<const std::int64_t> ids, BufferPool& pool) const;

  // Applies one round, and fills in `changes` and `ceiling` unless they are null. A rule of another
  // name than the last starts with fresh state, at step 1. Fails if the rule does.
  absl::Status Update(const Rule& rule, const RowGradients& gradients, BufferPool& pool,
                      Changes* changes = nullptr, Ceiling* ceiling = nullptr);
  // Reverts the latest update that has not been undone yet.
  void Undo(const Changes& changes);

 private:
  void AdoptLayoutOf(const Rule& rule, Changes* changes);

  std::shared_ptr<const KeySpec> spec_;
  RowLayout layout_;
  Counters counters_;
  std::array<std::shared_ptr<RecordStore>, 2> stores_;
};

// Returns the bytes of one record.
std::size_t StrideOf(const KeySpec& table, const RowLayout& layout, Partition::Kind kind);

// Copies a row's head and value, and each slot of state that has one rule and width in both
// layouts.
void CopyRecord(const KeySpec& table, const RowLayout& from_layout, const std::byte* from,
                const RowLayout& to_layout, std::byte* to);

}  // namespace kvstore
