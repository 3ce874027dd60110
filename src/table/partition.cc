#include "table/partition.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/status.h"
#include "table/first_value.h"
#include "table/partition_update.h"

namespace kvstore {
namespace {

// State that new options no longer use is kept, as it is for other keys.
RowLayout LayoutFor(const Rule& rule, const RowLayout& present, std::int64_t dim) {
  RowLayout layout = rule.name() == present.rule ? present : RowLayout{rule.name()};
  std::vector<std::int64_t>& widths = layout.state_widths;
  widths.resize(std::max<std::size_t>(widths.size(), rule.traits().num_states));
  for (int slot = 0; slot < rule.traits().num_states; ++slot) {
    if (rule.UsesState(slot)) widths[slot] = rule.traits().row_wise ? 1 : dim;
  }
  return layout;
}

}  // namespace

bool RowLayout::Fits(const KeySpec& table) const {
  return std::ranges::all_of(state_widths, [&](std::int64_t width) {
    return width == 0 || width == 1 || width == table.row_width();
  });
}

std::size_t StrideOf(const KeySpec& table, const RowLayout& layout, Partition::Kind kind) {
  if (kind == Partition::kCandidates) return sizeof(RecordHead) + sizeof(std::uint32_t);
  return sizeof(RecordHead) + SizeOf(table.dtype()) * std::accumulate(layout.state_widths.begin(),
                                                                      layout.state_widths.end(),
                                                                      table.row_width());
}

void CopyRecord(const KeySpec& table, const RowLayout& from_layout, const std::byte* from,
                const RowLayout& to_layout, std::byte* to) {
  const std::size_t state_offset = sizeof(RecordHead) + table.row_bytes();
  to = std::copy_n(from, state_offset, to);
  if (from_layout.rule != to_layout.rule) return;
  from += state_offset;
  const std::size_t element = SizeOf(table.dtype());
  const std::size_t slots =
      std::min(from_layout.state_widths.size(), to_layout.state_widths.size());
  for (std::size_t slot = 0; slot < slots; ++slot) {
    const std::size_t from_bytes = from_layout.state_widths[slot] * element;
    const std::size_t to_bytes = to_layout.state_widths[slot] * element;
    if (from_bytes == to_bytes) std::copy_n(from, from_bytes, to);
    from += from_bytes;
    to += to_bytes;
  }
}

Partition::Partition(std::shared_ptr<const KeySpec> table, RowLayout layout)
    : spec_(std::move(table)), layout_(std::move(layout)) {
  for (const Kind kind : kKinds) {
    stores_[kind] = std::make_shared<RecordStore>(StrideOf(*spec_, layout_, kind));
  }
}

RecordStore& Partition::MutableRecords(Kind kind) {
  std::shared_ptr<RecordStore>& store = stores_[kind];
  if (!IsSoleOwner(store)) store = std::make_shared<RecordStore>(*store);
  return *store;
}

Buffer Partition::Bytes(Kind kind) const {
  const RecordStore& store = records(kind);
  return {store.At(0), store.size() * store.stride(), stores_[kind]};
}

std::optional<std::size_t> Partition::CostIfRewrittenFor(const Rule& rule) const {
  const RowLayout layout = LayoutFor(rule, layout_, spec_->row_width());
  if (layout == layout_) return std::nullopt;
  const RecordStore& rows = records(kRows);
  return Cost() - rows.size() * rows.stride() + rows.size() * StrideOf(*spec_, layout, kRows);
}

std::int64_t Partition::CountRows() const {
  const RecordStore& rows = records(kRows);
  if (spec_->table()->max_age == 0) return rows.size();
  std::int64_t count = 0;
  for (RecordStore::Number i = 0; i < rows.size(); ++i) count += HasExpired(rows.HeadAt(i)) ? 0 : 1;
  return count;
}

Buffer Partition::Read(std::span<const std::int64_t> ids, BufferPool& pool) const {
  if (ids.empty()) return {};
  const RecordStore& rows = records(kRows);
  const std::size_t bytes = spec_->row_bytes();
  Buffer out = pool.Take(ids.size() * bytes);
  rows.ForEachLookup(ids, [&](std::size_t i, RecordStore::Number number) {
    if (number == RecordStore::kNone || HasExpired(rows.HeadAt(number))) {
      WriteFirstValue(*spec_->table(), ids[i], out.data + i * bytes);
    } else {
      CopyRow(out.data + i * bytes, rows.At(number) + sizeof(RecordHead), bytes);
    }
  });
  return out;
}

absl::Status Partition::Update(const Rule& rule, const RowGradients& gradients, BufferPool& pool,
                               Changes* changes, Ceiling* ceiling) {
  if (changes != nullptr) changes->counters = counters_;
  AdoptLayoutOf(rule, changes);
  const bool notes = changes != nullptr && !changes->replaced;
  for (const Kind kind : kKinds) {
    MutableRecords(kind).NoteChangesIn(notes ? &changes->before[kind] : nullptr);
  }
  if (notes) {
    changes->before[kRows].numbers.reserve(gradients.ids.size());
    changes->before[kRows].records.reserve(gradients.ids.size() * records(kRows).stride());
  }
  Ceiling none;
  absl::Status status = Catching(
      [&] { UpdatePartition(*this, rule, gradients, pool, ceiling != nullptr ? *ceiling : none); });
  for (const Kind kind : kKinds) stores_[kind]->NoteChangesIn(nullptr);
  return status;
}

void Partition::AdoptLayoutOf(const Rule& rule, Changes* changes) {
  RowLayout layout = LayoutFor(rule, layout_, spec_->row_width());
  if (layout == layout_) return;
  if (changes != nullptr) changes->replaced = std::make_shared<Partition>(*this);
  const bool same_rule = layout.rule == layout_.rule;
  const RecordStore& old_rows = records(kRows);
  auto rows = std::make_shared<RecordStore>(StrideOf(*spec_, layout, kRows));
  const std::vector<std::byte> fresh = FreshState(*spec_, layout, rule);
  const std::size_t state_offset = rows->stride() - fresh.size();
  for (RecordStore::Number i = 0; i < old_rows.size(); ++i) {
    std::byte* record = rows->At(rows->Add(old_rows.HeadAt(i)));
    std::ranges::copy(fresh, record + state_offset);
    CopyRecord(*spec_, layout_, old_rows.At(i), layout, record);
  }
  stores_[kRows] = std::move(rows);
  layout_ = std::move(layout);
  counters_.state_since = counters_.clock;
  if (!same_rule) counters_.step = 0;
}

void Partition::Undo(const Changes& changes) {
  if (changes.replaced) {
    *this = *changes.replaced;
    return;
  }
  counters_ = changes.counters;
  for (const Kind kind : kKinds) {
    const RecordStore::UndoLog& before = changes.before[kind];
    MutableRecords(kind).Overwrite(before.size, before.numbers, before.records.data());
  }
}

}  // namespace kvstore
