#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "worker/engine.h"

namespace kvstore {

// A worker's side of the meetings behind Join and the collective calls. One call at a time.
class Collectives {
 public:
  struct Call {
    proto::BarrierRequest::Kind kind;
    // The same on workers that make the same call.
    std::string tag;
    // OPEN and PERIODIC. Runs between two meetings, while no worker trains, and again if a worker
    // dies meanwhile. All get what the leader's has put in the outcome.
    std::function<absl::Status(const proto::Barrier& opening, proto::Outcome& outcome)> work;
    std::int64_t step = 0;
    // Runs before held transfers go on.
    std::function<void(const proto::Outcome&)> on_done;
  };

  // The references outlive this.
  Collectives(SchedulerClient& scheduler_client, Engine& engine,
              const SchedulerClient::Admission& admission);

  // Returns the meeting that ended the call.
  absl::StatusOr<proto::Barrier> Make(const Call& call);
  // Finishes this worker's transfers, and says goodbye to the servers and the scheduler.
  absl::Status Leave();

  std::uint32_t epoch() const { return epoch_; }
  // The whole job's, from before this worker came too.
  std::int64_t completed_calls() const { return completed_calls_; }

 private:
  absl::StatusOr<proto::Barrier> EnterUntilDone(const Call& call);
  absl::StatusOr<proto::Barrier> EnterBarrier(proto::BarrierRequest barrier_request);
  void Remember(const proto::Barrier& barrier);

  SchedulerClient& scheduler_client_;
  Engine& engine_;
  std::uint32_t epoch_ = 0;
  std::int64_t completed_calls_ = 0;
};

}  // namespace kvstore
