#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/completion.h"
#include "kvstore/kvstore.h"
#include "protocol/batch.h"
#include "protocol/key_spec.h"
#include "updater/rule.h"

namespace kvstore {

// One transfer of one key, already checked against the key. The arrays are lent for the call.
struct Call {
  std::shared_ptr<const KeySpec> key;
  Op op = Op::kPull;
  const NDArray* source = nullptr;
  const NDArray* target = nullptr;
  // Of a push.
  std::shared_ptr<const WireSettings> settings;
  int priority = 0;
};

// Where a KVStore's keys live. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int num_workers() const = 0;
  virtual int num_servers() const = 0;

  // Why the store has failed for good, if it has.
  virtual absl::Status health() const = 0;

  // Asks those who will run the optimizer whether they can.
  virtual absl::StatusOr<RuleTraits> CheckSettings(const proto::Settings& settings) = 0;
  // The newest settings' stamp that this worker has heard of.
  virtual std::uint64_t newest_stamp() const = 0;

  // Returns the key as it is stored, which may be split in another way than `key`.
  virtual absl::StatusOr<std::shared_ptr<const KeySpec>> Init(const KeySpec& key,
                                                              const NDArray& value,
                                                              const RuleTraits& optimizer) = 0;
  virtual absl::StatusOr<std::shared_ptr<Completion>> Start(const Call& call) = 0;
  virtual absl::Status WaitAll() = 0;

  virtual absl::Status Join() = 0;
  virtual absl::Status Barrier() = 0;
  virtual absl::Status Broadcast(const NDArray& array, int root) = 0;
  virtual absl::Status Allreduce(const NDArray& array, ReduceOp op) = 0;

  // One of these is the last call.
  virtual absl::Status Close() = 0;
  virtual void Abandon(const std::string& why) = 0;
};

inline absl::Status StoreIsClosed() {
  return absl::FailedPreconditionError("the store is closed. Make Close its last call.");
}

std::unique_ptr<Backend> MakeLocalBackend(const Registry& registry);

// Blocks until the job has started.
absl::StatusOr<std::unique_ptr<Backend>> MakeDistBackend(const std::string& type,
                                                         const Registry& registry,
                                                         const Options& variables);

}  // namespace kvstore
