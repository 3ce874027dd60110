#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/time.h"
#include "kvstore/checkpoint.h"
#include "protocol/key_spec.h"
#include "table/partition.h"
#include "updater/block_image.h"

// Writes a checkpoint. A save is BeginSave on one server, WritePart on all, and PublishSave on one,
// each on the server's checkpoint thread; the local store calls all three itself. `path` is the
// user's checkpoint, a directory that every server sees.
//
// Each call blocks on storage, is thread-safe and throws nothing. Whenever one fails, or its
// process is killed or frozen, `path` holds the earlier checkpoint or a later one, whole.
//
//   InvalidArgument     a bad path, folder, block, receipt or blob
//   ResourceExhausted   the disk is full
//   FailedPrecondition  the storage is not shared or not writable, the save was overtaken, or a
//                       trained key has NaN
//   Unavailable         any other failure of the storage

namespace kvstore {

inline constexpr std::size_t kMaxBlobBytes = std::size_t{8} << 20;

// Called for each array, and each MiB of a larger one. False cancels the call (Cancelled). May
// be empty.
using Progress = std::function<bool()>;

struct SavedBlock {
  std::shared_ptr<const KeySpec> key;
  std::uint32_t block = 0;
  BlockImage image;
  // The number of pushes and skips of the worker that has made the most.
  std::uint64_t rounds = 0;
  // A table's block has this in place of the image.
  std::optional<Partition> partition;
};

// Whether a block with this optimizer holds the result of training, and not just what was last
// pushed or its first value.
inline bool Trains(const std::string& rule) { return !rule.empty() && rule != "assign"; }

// Makes `path` if need be, and in it a new folder whose generation is above all that are there.
// Returns the folder's name.
absl::StatusOr<std::string> BeginSave(const std::string& path);

// For a server that is about to write or publish: waits up to `timeout` until this host sees the
// folder and the files of `receipts`, which another host made. The next step reports what it lacks.
void AwaitSave(const std::string& path, const std::string& folder,
               const std::vector<std::string>& receipts, Duration timeout,
               const Progress& progress);

// Writes `blocks`, which may be none, durably. Each server gives its own `writer` number, and may
// call again with it. Returns a small receipt for PublishSave.
absl::StatusOr<std::string> WritePart(const std::string& path, const std::string& folder,
                                      int writer, std::span<const SavedBlock> blocks,
                                      const Progress& progress, const SaveOptions& options = {});

// Takes one receipt from each writer. Checks that their files hold every block of their keys once,
// makes the save the checkpoint, atomically and durably, and removes the lower generations that are
// not to be kept. Lower saves that were unfinished can then never be published. May be repeated
// with the same arguments.
absl::Status PublishSave(const std::string& path, const std::string& folder,
                         const std::vector<std::string>& receipts, const std::string& blob,
                         const SaveOptions& options = {});

// Removes a folder unless it has been published, even if PublishSave is running. Best effort.
void DiscardSave(const std::string& path, const std::string& folder);

}  // namespace kvstore
