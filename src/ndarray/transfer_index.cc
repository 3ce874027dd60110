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
  const bool replaces =
      transfer.queue != nullptr && first_.queue == transfer.queue && first_.bytes == transfer.bytes;
  if (!first_.done || (replaces ? !Failed(*first_.done) : Succeeded(*first_.done))) {
    return std::exchange(first_, std::move(transfer)).done;
  }
  if (!others_) others_ = std::make_unique<Others>();
  return others_->Add(std::move(transfer));
}

void TransferIndex::VisitOverlapping(ByteRange bytes,
                                     absl::FunctionRef<Action(const Transfer&)> visit) {
  if (first_.done && first_.bytes.Overlaps(bytes) &&
      (Succeeded(*first_.done) || visit(first_) == Action::kDrop)) {
    first_.done.reset();
  }
  if (others_) others_->VisitOverlapping(bytes, visit);
}

std::shared_ptr<Completion> TransferIndex::Others::Add(Transfer transfer) {
  const Position position = {
      static_cast<int>(std::bit_width(transfer.bytes.end - transfer.bytes.begin)), transfer.bytes,
      reinterpret_cast<std::uintptr_t>(transfer.queue)};
  const auto next = transfers.upper_bound(position);
  if (transfer.queue != nullptr && next != transfers.begin()) {
    auto& [last_position, last] = *std::prev(next);
    if (last_position == position && !Failed(*last.done)) {
      return std::exchange(last.done, std::move(transfer.done));
    }
  }
  transfers.emplace_hint(next, position, std::move(transfer));

  // Sweeping at each doubling costs a constant per transfer.
  if (transfers.size() >= sweep_at) {
    std::erase_if(transfers, [](const auto& entry) { return Succeeded(*entry.second.done); });
    sweep_at = std::max(kFirstSweep, 2 * transfers.size());
  }
  return nullptr;
}

void TransferIndex::Others::VisitOverlapping(ByteRange bytes,
                                             absl::FunctionRef<Action(const Transfer&)> visit) {
  auto entry = transfers.begin();
  while (entry != transfers.end()) {
    const int length_class = entry->first.length_class;
    const std::uintptr_t reach = std::min(bytes.begin, std::uintptr_t{1} << length_class);
    const Position stop = {length_class, {bytes.end, 0}};
    entry = transfers.lower_bound({length_class, {bytes.begin - reach, 0}});
    while (entry != transfers.end() && entry->first < stop) {
      const Transfer& transfer = entry->second;
      const bool drop = transfer.bytes.Overlaps(bytes) &&
                        (Succeeded(*transfer.done) || visit(transfer) == Action::kDrop);
      entry = drop ? transfers.erase(entry) : std::next(entry);
    }
    entry = transfers.lower_bound({length_class + 1});
  }
}

}  // namespace kvstore
