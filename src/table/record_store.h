#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "protocol/key_spec.h"
#include "table/growing_memory.h"
#include "updater/row_copy.h"

// The storage of a partition: fixed-size records side by side with no gaps, under a hash index of
// their ids. Partition owns the stores, and patches and checkpoints reach them through it. A store
// has no lock, and running out of memory throws.
namespace kvstore {

// The start of every record. It is aligned only to four bytes, so it is accessed by memcpy.
struct RecordHead {
  std::int64_t id;
  // The partition's clock when a push last named the id.
  std::uint64_t stamp;

  static RecordHead Of(const std::byte* record) {
    RecordHead head;
    std::memcpy(&head, record, sizeof(head));
    return head;
  }
  void Store(std::byte* record) const { std::memcpy(record, this, sizeof(*this)); }
};

class RecordStore {
 public:
  using Number = std::uint32_t;
  static constexpr Number kNone = ~Number{0};
  // The index's slots have 4 bytes, and at least three in eight are used.
  static constexpr std::size_t kMostIndexBytesPerRecord = 11;

  // A store's earlier size and records. If a number appears twice, its first record counts.
  struct UndoLog {
    Number size = 0;
    std::vector<Number> numbers;
    std::vector<std::byte> records;
  };

  explicit RecordStore(std::size_t stride);
  RecordStore(const RecordStore& other);
  RecordStore& operator=(const RecordStore&) = delete;

  std::size_t stride() const { return stride_; }
  std::size_t CostOfRecord() const { return stride_ + kMostIndexBytesPerRecord; }
  Number size() const { return size_; }
  // The pointer is valid until the next record is added.
  std::byte* At(Number number) const { return records_.data() + number * stride_; }
  RecordHead HeadAt(Number number) const { return RecordHead::Of(At(number)); }

  Number Find(std::int64_t id) const;
  // Calls visit(i, Find(ids[i])) in order, having fetched the record. `visit` may change the store.
  template <typename Visit>
  void ForEachLookup(std::span<const std::int64_t> ids, const Visit& visit) const;

  // Makes Change, Add and Erase save what they overwrite in `before`, until it is called with null.
  void NoteChangesIn(UndoLog* before);
  std::byte* Change(Number number);
  // The id must be new. The caller fills in the rest of the record.
  Number Add(RecordHead head);
  // The last record moves into the erased one's place.
  void Erase(Number number);

  // Adds whole records, whose ids are not there yet.
  void Append(std::span<const std::byte> records);
  // Resizes the store to `size`, and writes those of the records whose numbers are below that. They
  // must include every record that the store lacks.
  void Overwrite(Number size, std::span<const Number> numbers, const std::byte* records);

 private:
  // A slot is 0, or has a record's number plus 1 under `mask_`, and the rest of its hash above.
  using Slot = std::uint32_t;

  static Slot HashOf(std::int64_t id) { return static_cast<Slot>(Scramble(id)); }
  Slot* slots() const { return reinterpret_cast<Slot*>(index_.data()); }
  // Returns the first record that could have this hash, or kNone, without reading any record.
  Number Guess(Slot hash) const {
    for (Slot i = hash & mask_;; i = (i + 1) & mask_) {
      const Slot slot = slots()[i];
      if (slot == 0 || (slot ^ hash) <= mask_) return (slot & mask_) - 1;
    }
  }
  // Returns the slot that names the record, or else the empty slot that ends the search.
  Slot* SlotOf(Number number) const;
  void Index(Number begin, Number end);
  void Unindex(Number number);
  void Reserve(std::size_t size);

  const std::size_t stride_;
  Number size_ = 0;
  GrowingMemory records_;
  GrowingMemory index_;
  Slot mask_ = 0;
  UndoLog* before_ = nullptr;
};

// A lookup misses the cache twice, in the index and in the record, so it is a pipeline of three
// stages: prefetch the slot, prefetch the record, and visit.
template <typename Visit>
void RecordStore::ForEachLookup(std::span<const std::int64_t> ids, const Visit& visit) const {
  constexpr std::size_t kLag = kPrefetchDistance;
  std::array<Slot, kLag> hashes{};
  std::array<Number, kLag> guesses{};
  for (std::size_t i = 0; i < ids.size() + 2 * kLag; ++i) {
    Slot& hash = hashes[i % kLag];
    Number& guess = guesses[i % kLag];
    if (const std::size_t due = i - 2 * kLag; due < ids.size()) {
      visit(due, guess < size_ && HeadAt(guess).id == ids[due] ? guess : Find(ids[due]));
    }
    guess = i - kLag < ids.size() ? Guess(hash) : kNone;
    if (guess != kNone) PrefetchRow(At(guess), stride_);
    if (i < ids.size()) __builtin_prefetch(slots() + ((hash = HashOf(ids[i])) & mask_));
  }
}

}  // namespace kvstore
