#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/completion.h"
#include "kvstore/kvstore.h"
#include "kvstore/reader.h"
#include "node/host.h"
#include "protocol/batch.h"
#include "protocol/key_spec.h"
#include "updater/rule.h"
#include "worker/array_call.h"
#include "worker/call.h"

namespace kvstore {

using KeySpecs = std::vector<std::shared_ptr<const KeySpec>>;

struct NewKey {
  KeySpec spec;
  NDArray value;
};

struct KeyHistory {
  KeyId id;
  // The one that has trained the key, or "".
  std::string optimizer;
};

struct Loaded {
  std::string blob;
  std::vector<KeyHistory> keys;
};

// Where a KVStore's keys live. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int num_workers() const = 0;
  virtual int num_servers() const = 0;
  virtual bool restarted() const = 0;
  virtual std::size_t block_bytes() const = 0;
  // For an array that this store moves fastest. Throws Error.
  virtual Buffer Allocate(std::size_t bytes) = 0;

  // Why the store has failed for good, if it has.
  virtual absl::Status health() const = 0;

  // Asks those who will run the optimizer whether they can.
  virtual absl::StatusOr<RuleTraits> CheckSettings(const proto::Settings& settings) = 0;
  // Before the optimizer is set for keys that exist and would need more state. Refuses if there is
  // no room for that, and otherwise keeps the room.
  virtual absl::Status PlanState(const proto::Settings& /*settings*/,
                                 const std::vector<KeyId>& /*keys*/) {
    return absl::OkStatus();
  }
  // The newest settings' stamp that this worker has heard of.
  virtual std::uint64_t newest_stamp() const = 0;

  // For distinct keys. Returns them as they are stored, which may be split in another way.
  virtual absl::StatusOr<KeySpecs> Init(std::span<const NewKey> keys) = 0;
  // One transfer of all the calls, which differ only in their keys, arrays and settings. It may
  // move from their keys and settings. Only a sole call has several arrays in a list.
  virtual absl::StatusOr<std::shared_ptr<Completion>> Start(std::span<Call> calls) = 0;
  virtual absl::Status WaitAll() = 0;

  virtual absl::Status Join() = 0;
  virtual absl::Status Barrier() = 0;
  virtual absl::Status Exchange(const ArrayCall& call) = 0;
  virtual absl::StatusOr<ResumePoint> Resume(const KeySpecs& keys) = 0;

  // `step` is not 0 for a periodic save, which a restarted worker may find done. Returns if it
  // saved.
  virtual absl::StatusOr<bool> Save(const std::string& path, const std::string& blob,
                                    std::int64_t step, const SaveOptions& options) = 0;
  virtual absl::StatusOr<Loaded> Load(const std::string& path, const LoadOptions& options) = 0;
  // Of all keys in the store, also those that this worker has not made. Some may repeat.
  virtual absl::StatusOr<std::vector<std::string>> ListNames() = 0;
  // The keys that an optimizer had trained when this worker was restarted.
  virtual absl::StatusOr<std::vector<KeyHistory>> ListTrained() {
    return std::vector<KeyHistory>();
  }

  // One of these is the last call.
  virtual absl::Status Close() = 0;
  virtual void Abandon(const std::string& why) = 0;
};

// For Resume: whether the keys have all had as many steps.
absl::Status CheckInStep(const KeySpecs& keys, const std::vector<std::uint64_t>& steps);

inline absl::Status StoreIsClosed() {
  return absl::FailedPreconditionError("the store is closed. Make Close its last call.");
}

// With `on_gpus`, a key moves to a GPU at its first transfer of GPU arrays.
std::unique_ptr<Backend> MakeLocalBackend(const Registry& registry, bool on_gpus, Duration timeout,
                                          int threads);

// Blocks until the job has started.
absl::StatusOr<std::unique_ptr<Backend>> MakeDistBackend(const std::string& type,
                                                         const Registry& registry, Config config,
                                                         Host& host);

// Makes the public handles, also on a simulated host.
class StoreAccess {
 public:
  static std::unique_ptr<KVStore> Wrap(std::string type, std::unique_ptr<Backend> backend);
  // Throws Error.
  static std::unique_ptr<Reader> Connect(Config config, const Registry& registry, Host& host);
};

}  // namespace kvstore
