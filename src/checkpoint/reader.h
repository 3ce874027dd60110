#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "protocol/key_spec.h"
#include "updater/block_image.h"

namespace kvstore {

struct SavedKey {
  // As it was split.
  KeySpec spec;
  // The most of any block.
  std::uint64_t rounds = 0;
  // The optimizers that have run on its blocks, and the range of their steps.
  std::set<std::string> rules;
  std::int64_t min_step = 0;
  std::int64_t max_step = 0;
  // Of the value, the master and the state.
  std::uint64_t stored_bytes = 0;
};

// A published checkpoint. It holds its files open, so on a local disk a later save does not disturb
// it. Thread-safe and cheap to copy; throws nothing.
//
//   NotFound            no checkpoint, only an unfinished save, or a missing file
//   DataLoss            a damaged file
//   FailedPrecondition  a newer format, or no permission
class Checkpoint {
 public:
  using Sink = std::function<absl::Status(std::span<const std::byte>)>;

  // Verifies the manifest, the blob, and the size and header of each part.
  static absl::StatusOr<Checkpoint> Open(const std::string& path);

  const std::string& blob() const;
  // The generation that was opened.
  const std::string& folder() const;
  // In the order of their names.
  const std::vector<SavedKey>& keys() const;
  // Null if there is none.
  const SavedKey* Find(const std::string& name) const;

  // Block `block` of `layout`, verified, in fresh aligned buffers. `layout` has a saved key's name,
  // type and shape, but may be split differently. Then the rule and step are those of the first
  // saved block that it overlaps. Where another lacks a state slot or has another rule, the state
  // is zeros; where it lacks the master, that is the widened value.
  absl::StatusOr<BlockImage> Read(const KeySpec& layout, std::uint32_t block) const;

  // Gives `sink` a key's whole value in order, verified, at most 1 MiB at a time.
  absl::Status StreamValue(const std::string& name, const Sink& sink) const;

  // Verifies what Open has not: every array.
  absl::Status Verify() const;

 private:
  struct State;
  explicit Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace kvstore
