#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/completion.h"
#include "device/stream.h"
#include "kvstore/ndarray.h"
#include "protocol/batch.h"
#include "protocol/key_spec.h"

namespace kvstore {

// What a transfer's answers said.
struct ReplySummary {
  // The least over its blocks. How many of this rank's pushes and skips have been taken in.
  std::uint64_t applied = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t version = std::numeric_limits<std::uint64_t>::max();
  // Of a table: the rows that it has, and those that a push found no room for.
  std::int64_t rows = 0;
  std::uint64_t refused = 0;
};

template <typename T>
std::span<const T> One(const T& item) {
  return {&item, 1};
}

// One key's part of a call, already checked against the key. The arrays are lent for the call.
struct Call {
  std::shared_ptr<const KeySpec> key;
  Op op = Op::kPull;
  // Each list is all on GPUs or all on the CPU. The sources' sum is one push.
  std::span<const NDArray> sources;
  std::span<const NDArray> targets;
  // Of a push.
  std::shared_ptr<const Note> settings;
  int priority = 0;
  // See RequestRecord.
  std::uint64_t min_version = 0;
  std::uint64_t max_staleness = kAnyStaleness;
  std::shared_ptr<ReplySummary> summary;
  // One array, if the op names rows. Then each list has at most one too.
  std::span<const NDArray> ids;
  // Of a push.
  Compression compression;

  // Of the memory that it keeps alive while it waits.
  std::size_t bytes() const;
};

inline bool OnGpus(std::span<const NDArray> list) {
  return !list.empty() && list.front().device().is_gpu();
}

// The elements of a call's arrays, for after the call has returned.
struct CallMemory {
  // Waits for nothing.
  static CallMemory Of(const Call& call);

  absl::InlinedVector<Address, 1> sources;
  absl::InlinedVector<Address, 1> targets;
  absl::InlinedVector<std::shared_ptr<void>, 2> owners;
  Address ids;
  DType id_type = DType::kInt64;
  std::size_t num_ids = 0;
};

// Whether a matrix has the rows that the call names. Waits for the ids.
absl::Status CheckRowIds(const Call& call);

// The GPUs' work that the calls must follow. Fails if a GPU has, or a pull has torn a source.
absl::StatusOr<std::vector<Event>> PrepareArrays(std::span<const Call> calls);

// Makes later use of the call's arrays wait for `done`, and adds to `after` the transfers that it
// must follow. See ArrayAccess::BeginTransfer.
void ClaimArrays(const Call& call, const void* queue, const std::shared_ptr<Completion>& done,
                 std::vector<std::shared_ptr<Completion>>& after);

// Whether the calls can run in any order: their keys differ, and none writes what another uses.
bool AreIndependent(std::span<const Call> calls);

}  // namespace kvstore
