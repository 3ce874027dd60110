#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/memory.h"
#include "base/patience.h"
#include "protocol/batch.h"
#include "protocol/control.h"
#include "protocol/placement.h"
#include "server/attendance.h"

namespace kvstore {

struct ShardOptions {
  int server = 0;
  int num_workers = 1;
  bool synchronous = true;
  ShardMap map;
  Duration timeout{};
};

// What the server's logic wants done. Messages are addressed by worker rank.
struct ShardEffects {
  std::vector<Outgoing> messages;
  std::vector<std::string> warnings;
  // The first reason to end the job.
  std::optional<Failure> failure;
};

// What the parts of one ShardStore share.
struct ShardContext {
  explicit ShardContext(ShardOptions shard_options)
      : options(std::move(shard_options)), attendance(options.num_workers) {}

  void Send(int rank, const proto::Control& message) {
    effects.messages.push_back({rank, Encode(message)});
  }

  void Fail(Failure failure) {
    if (!effects.failure) effects.failure = std::move(failure);
  }

  // Warns of a long wait, and in the end fails the job. `describe(time waited)` gives the message
  // and the worker to blame.
  template <typename Describer>
  void CheckStall(Patience& patience, Instant now, const Describer& describe) {
    const Patience::Verdict verdict =
        patience.Check(now, options.timeout, Patience::kQuietInTraining);
    if (verdict == Patience::Verdict::kKeepWaiting) return;
    const auto [message, culprit] = describe(FormatSeconds(patience.waited(now)));
    if (verdict == Patience::Verdict::kWarn) {
      effects.warnings.push_back(message);
    } else {
      Fail({absl::DeadlineExceededError(message), NodeId{Role::kWorker, culprit}});
    }
  }

  const ShardOptions options;
  BufferPool pool;
  Attendance attendance;
  ShardEffects effects;
};

}  // namespace kvstore
