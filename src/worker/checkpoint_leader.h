#pragma once

#include <string>
#include <vector>

#include "worker/backend.h"
#include "worker/engine.h"

namespace kvstore {

// Takes the servers through a save or a load, for one worker while the others wait. If a server
// dies or shards move meanwhile, it starts again.
class CheckpointLeader {
 public:
  // `engine` outlives this.
  CheckpointLeader(Engine& engine, int num_shards, std::string path)
      : engine_(engine), num_shards_(num_shards), path_(std::move(path)) {}

  absl::Status Save(const std::string& blob, const SaveOptions& options);
  // The servers check every file before any changes a block. Once they may have begun to, a
  // failure is the job's.
  absl::StatusOr<proto::CheckpointResult> Load(const LoadOptions& options);
  // As Backend::ListTrained. It needs no path, and the other workers need not wait.
  absl::StatusOr<std::vector<KeyHistory>> ListTrained();

 private:
  absl::StatusOr<bool> TrySave(const std::string& folder, const std::string& blob,
                               const SaveOptions& options);
  absl::StatusOr<std::optional<proto::CheckpointResult>> TryLoad(const LoadOptions& options,
                                                                 bool& begun);
  absl::StatusOr<ControlRequests::Replies> Order(proto::CheckpointTask::Step step,
                                                 ControlRequests::Whom whom,
                                                 proto::CheckpointTask task = {});
  bool CoversEachShardOnce(const ControlRequests::Replies& replies) const;
  absl::Status TooManyAttempts(const char* call) const;

  Engine& engine_;
  const int num_shards_;
  const std::string path_;
};

std::vector<KeyHistory> HistoriesIn(const proto::CheckpointResult& result);

}  // namespace kvstore
