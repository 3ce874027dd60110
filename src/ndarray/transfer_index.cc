#include "ndarray/transfer_index.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

namespace kvstore {
namespace {

bool Succeeded(const Completion& completion) {
  return completion.done() && completion.status().ok();
}

bool Failed(const Completion& completion) { return completion.done() && !completion.status().ok(); }

}  // namespace

std::shared_ptr<Completion> TransferIndex::Add(Transfer transfer) {
  const Position position = {
      static_cast<int>(std::bit_width(transfer.bytes.end - transfer.bytes.begin)), transfer.bytes,
      reinterpret_cast<std::uintptr_t>(transfer.lane)};
  const auto next = transfers_.upper_bound(position);
  if (next != transfers_.begin()) {
    auto& [last_position, last] = *std::prev(next);
    if (last_position == position && !Failed(*last.done)) {
      return std::exchange(last.done, std::move(transfer.done));
    }
  }
  transfers_.emplace_hint(next, position, std::move(transfer));

  // Sweeping at each doubling costs a constant per transfer.
  if (transfers_.size() >= sweep_at_) {
    std::erase_if(transfers_, [](const auto& entry) { return Succeeded(*entry.second.done); });
    sweep_at_ = std::max(kFirstSweep, 2 * transfers_.size());
  }
  return nullptr;
}

void TransferIndex::VisitOverlapping(ByteRange bytes,
                                     absl::FunctionRef<Verdict(const Transfer&)> visit) {
  auto entry = transfers_.begin();
  while (entry != transfers_.end()) {
    const int length_class = entry->first.length_class;
    const std::uintptr_t reach = std::min(bytes.begin, std::uintptr_t{1} << length_class);
    const Position stop = {length_class, {bytes.end, 0}};
    entry = transfers_.lower_bound({length_class, {bytes.begin - reach, 0}});
    while (entry != transfers_.end() && entry->first < stop) {
      const Transfer& transfer = entry->second;
      const bool drop = transfer.bytes.Overlaps(bytes) &&
                        (Succeeded(*transfer.done) || visit(transfer) == Verdict::kDrop);
      entry = drop ? transfers_.erase(entry) : std::next(entry);
    }
    entry = transfers_.lower_bound({length_class + 1});
  }
}

}  // namespace kvstore
