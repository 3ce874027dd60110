#include "table/partition_update.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/status.h"
#include "ndarray/convert.h"
#include "table/first_value.h"

namespace kvstore {
namespace {

using Number = RecordStore::Number;
constexpr Number kNone = RecordStore::kNone;

// An update looks for expired records among this many for each id that it names. In a steady state,
// a quarter at most are then expired.
constexpr std::size_t kSweptPerId = 4;
constexpr std::size_t kSweptAtLeast = 16;
// Finding the oldest takes a full pass, so an eviction frees this extra share of the limit.
constexpr double kEvictedShare = 1.0 / 32;

class Update {
 public:
  Update(Partition& partition, const Rule& rule, const RowGradients& gradients, BufferPool& pool,
         Partition::Ceiling& ceiling)
      : partition_(partition),
        ceiling_(ceiling),
        spec_(partition.spec()),
        options_(*spec_.table()),
        rule_(rule),
        gradients_(gradients),
        rows_(partition.MutableRecords(Partition::kRows)),
        candidates_(partition.MutableRecords(Partition::kCandidates)),
        fresh_state_(FreshState(spec_, partition.layout(), rule)),
        limit_(options_.max_bytes == 0 ? std::numeric_limits<std::size_t>::max()
                                       : options_.max_bytes / options_.partitions),
        // The layout may keep state that this rule has none of.
        fresh_(StepFor(/*has_new_state=*/rule.traits().num_states > 0 && !fresh_state_.empty()),
               pool),
        existing_(StepFor(/*has_new_state=*/false), pool) {}

  void Run() {
    rows_.ForEachLookup(gradients_.ids, [this](std::size_t i, Number number) { Take(i, number); });
    ApplyTiles();
    ++partition_.counters().clock;
    ++partition_.counters().step;
    if (options_.max_age != 0) Sweep(kSweptAtLeast + kSweptPerId * gradients_.ids.size());
    if (options_.when_full == WhenFull::kEvict && partition_.Cost() > limit_) Evict(limit_);
  }

 private:
  RowTile::Step StepFor(bool has_new_state) const {
    return {rule_,
            block_,
            spec_.dtype(),
            spec_.row_width(),
            partition_.counters().step + 1,
            gradients_.contributors,
            has_new_state};
  }
  RecordHead NewHead(std::int64_t id) const { return {id, partition_.counters().clock + 1}; }

  void Take(std::size_t i, Number number) {
    const std::int64_t id = gradients_.ids[i];
    const bool lives = number != kNone && !partition_.HasExpired(rows_.HeadAt(number));
    const bool is_fresh = !lives || rows_.HeadAt(number).stamp <= partition_.counters().state_since;
    if (lives) {
      NewHead(id).Store(rows_.Change(number));
    } else {
      number = Admits(id, gradients_.occurrences[i]) ? MakeRow(id) : kNone;
      if (number == kNone) return;
    }
    RowTile& tile = is_fresh ? fresh_ : existing_;
    tile.Add(id, number, gradients_.rows[i]);
    if (tile.full()) Apply(tile);
  }

  // Counts the pushes that name an id with no row, and returns whether it has earned one.
  bool Admits(std::int64_t id, std::uint32_t occurrences) {
    if (options_.admit_after == 1) return true;
    Number number = candidates_.Find(id);
    std::uint32_t earlier = 0;
    if (number != kNone && !partition_.HasExpired(candidates_.HeadAt(number))) {
      std::memcpy(&earlier, candidates_.At(number) + sizeof(RecordHead), sizeof(earlier));
    }
    occurrences += earlier;
    if (std::cmp_greater_equal(occurrences, options_.admit_after)) {
      if (number != kNone) candidates_.Erase(number);
      return true;
    }
    number = Claim(candidates_, id);
    if (number != kNone) {
      std::memcpy(candidates_.At(number) + sizeof(RecordHead), &occurrences, sizeof(occurrences));
    }
    return false;
  }

  Number MakeRow(std::int64_t id) {
    const Number number = Claim(rows_, id);
    if (number == kNone) return kNone;
    std::byte* value = rows_.At(number) + sizeof(RecordHead);
    WriteFirstValue(options_, id, value);
    std::ranges::copy(fresh_state_, value + spec_.row_bytes());
    return number;
  }

  // Stamps and returns the id's record, creating it if need be. Returns kNone if there is no room.
  Number Claim(RecordStore& store, std::int64_t id) {
    if (const Number number = store.Find(id); number != kNone) {
      NewHead(id).Store(store.Change(number));
      return number;
    }
    // Under kEvict, max_bytes may be exceeded until the update ends, but the server's memory never.
    const bool evicts = options_.when_full == WhenFull::kEvict;
    const std::size_t most = evicts ? ceiling_.bytes : std::min(limit_, ceiling_.bytes);
    const auto fits = [&] { return partition_.Cost() + store.CostOfRecord() <= most; };
    if (!fits() && options_.max_age != 0 && !std::exchange(purged_, true)) {
      // Erasing renumbers rows, so the pending tiles are applied first.
      ApplyTiles();
      Purge();
    }
    ceiling_.reached |= !fits() && most == ceiling_.bytes;
    if (!fits() && evicts && most >= store.CostOfRecord()) {
      ApplyTiles();
      Evict(most - store.CostOfRecord());
    }
    if (fits()) return store.Add(NewHead(id));
    ++partition_.counters().refusals;
    return kNone;
  }

  void Apply(RowTile& tile) {
    if (rows_.size() == 0) return;
    RowTile::Arrays arrays = {
        {rows_.At(0) + sizeof(RecordHead), rows_.stride(), spec_.row_bytes()}};
    for (int slot = 0; slot < rule_.traits().num_states; ++slot) {
      const RowArray last = arrays.back();
      arrays.push_back({last.first + last.bytes, last.stride,
                        partition_.layout().state_widths[slot] * SizeOf(spec_.dtype())});
    }
    ThrowIfError(tile.Apply(arrays));
  }
  void ApplyTiles() {
    Apply(fresh_);
    Apply(existing_);
  }

  // A record that the update under way has stamped is ahead of the clock.
  bool HasExpired(RecordHead head) const {
    return head.stamp <= partition_.counters().clock && partition_.HasExpired(head);
  }

  void Sweep(std::size_t count) {
    for (const Partition::Kind kind : Partition::kKinds) {
      RecordStore& store = partition_.MutableRecords(kind);
      std::uint64_t& next = partition_.counters().sweep[kind];
      for (std::size_t left = std::min<std::size_t>(count, store.size()); left > 0; --left) {
        if (next >= store.size()) next = 0;
        const auto number = static_cast<Number>(next);
        HasExpired(store.HeadAt(number)) ? store.Erase(number) : void(++next);
      }
    }
  }

  template <typename Condition>
  static void EraseIf(RecordStore& store, const Condition& is_due) {
    for (Number number = store.size(); number-- > 0;) {
      if (is_due(store.HeadAt(number))) store.Erase(number);
    }
  }

  void Purge() {
    for (RecordStore* store : {&rows_, &candidates_}) {
      EraseIf(*store, [this](RecordHead head) { return HasExpired(head); });
    }
  }

  // Rows and candidates lose the same share. Expired ones are the oldest, and so go first.
  void Evict(std::size_t limit) {
    const double kept_share =
        (1 - kEvictedShare) * static_cast<double>(limit) / static_cast<double>(partition_.Cost());
    const auto rank_of = [](RecordHead head) { return std::pair(head.stamp, Scramble(head.id)); };
    for (RecordStore* store : {&rows_, &candidates_}) {
      if (store->size() == 0) continue;
      std::vector<std::pair<std::uint64_t, std::uint64_t>> ranks(store->size());
      for (Number i = 0; i < store->size(); ++i) ranks[i] = rank_of(store->HeadAt(i));
      const auto last_to_go =
          ranks.end() - 1 - static_cast<std::ptrdiff_t>(kept_share * store->size());
      std::ranges::nth_element(ranks, last_to_go);
      EraseIf(*store, [&](RecordHead head) { return rank_of(head) <= *last_to_go; });
    }
  }

  Partition& partition_;
  Partition::Ceiling& ceiling_;
  const KeySpec& spec_;
  const TableOptions& options_;
  const Rule& rule_;
  const RowGradients& gradients_;
  const BlockInfo block_ = {spec_.name(), spec_.shape(), 0};
  RecordStore& rows_;
  RecordStore& candidates_;
  const std::vector<std::byte> fresh_state_;
  const std::size_t limit_;
  // One tile collects the rows whose state has not been used yet, and the other the rest.
  RowTile fresh_;
  RowTile existing_;
  bool purged_ = false;
};

}  // namespace

void UpdatePartition(Partition& partition, const Rule& rule, const RowGradients& gradients,
                     BufferPool& pool, Partition::Ceiling& ceiling) {
  Update(partition, rule, gradients, pool, ceiling).Run();
}

std::vector<std::byte> FreshState(const KeySpec& table, const RowLayout& layout, const Rule& rule) {
  std::vector<std::byte> state(StrideOf(table, layout, Partition::kRows) - sizeof(RecordHead) -
                               table.row_bytes());
  if (rule.InitialState() == 0) return state;
  const std::vector<double> values(state.size() / SizeOf(table.dtype()), rule.InitialState());
  Convert(DType::kFloat64, std::as_bytes(std::span(values)).data(), table.dtype(), state.data(),
          std::ssize(values));
  return state;
}

}  // namespace kvstore
