#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/functional/function_ref.h"
#include "base/completion.h"

// An interval index of the pushes and pulls that use an array's memory, which finds those that an
// access conflicts with. Storage owns it, and calls it under its own lock.
namespace kvstore {

// The addresses [begin, end).
struct ByteRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  static ByteRange Of(const std::byte* data, std::size_t size) {
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    return {begin, begin + size};
  }

  bool Overlaps(const ByteRange& other) const { return begin < other.end && other.begin < end; }
  auto operator<=>(const ByteRange&) const = default;
};

// Transfers that have succeeded are dropped along the way; those that have failed stay until a
// visitor drops them.
class TransferIndex {
 public:
  struct Transfer {
    ByteRange bytes;
    const void* queue;
    std::shared_ptr<Completion> done;
  };
  enum class Action { kKeep, kDrop };

  // A queue is ordered, so a transfer takes the place of the last one in its queue and bytes. That
  // one's completion is returned, for the caller to drop outside its lock.
  std::shared_ptr<Completion> Add(Transfer transfer);

  // Visits the unfinished and the failed transfers that overlap `bytes`.
  void VisitOverlapping(ByteRange bytes, absl::FunctionRef<Action(const Transfer&)> visit);

 private:
  // Ranges in one length class are shorter than 2^length_class, which bounds how far before a
  // query an overlapping one can begin. So one long range does not slow the search for short ones.
  struct Position {
    int length_class = 0;
    ByteRange bytes;
    std::uintptr_t queue = 0;

    auto operator<=>(const Position&) const = default;
  };
  static constexpr std::size_t kFirstSweep = 16;

  struct Others {
    std::shared_ptr<Completion> Add(Transfer transfer);
    void VisitOverlapping(ByteRange bytes, absl::FunctionRef<Action(const Transfer&)> visit);

    std::multimap<Position, Transfer> transfers;
    std::size_t sweep_at = kFirstSweep;
  };

  // Most arrays have one transfer at a time, which then costs no allocation.
  Transfer first_ = {};
  std::unique_ptr<Others> others_;
};

}  // namespace kvstore
