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
    proto::Barrier::Kind kind;
    // The same on workers that make the same call.
    std::string tag;
    // OPEN and PERIODIC. Runs between two meetings, while no worker trains, and again if a worker
    // dies meanwhile. All get what the leader's has put in the outcome.
    std::function<absl::Status(const proto::Meeting& opening, proto::Outcome& outcome)> work;
    std::int64_t step = 0;
    // Runs before held transfers go on.
    std::function<void(const proto::Outcome&)> on_done;
  };

  // The references outlive this.
  Collectives(Member& member, Engine& engine, const Member::Admission& admission);

  // Returns the meeting that ended the call.
  absl::StatusOr<proto::Meeting> Make(const Call& call);
  // Finishes this worker's transfers, and says goodbye to the servers and the scheduler.
  absl::Status Leave();

  std::uint32_t epoch() const { return epoch_; }
  // The whole job's, from before this worker came too.
  std::int64_t completed_calls() const { return completed_calls_; }

 private:
  absl::StatusOr<proto::Meeting> MeetUntilDone(const Call& call);
  absl::StatusOr<proto::Meeting> Meet(proto::Barrier barrier);
  void Remember(const proto::Meeting& meeting);

  Member& member_;
  Engine& engine_;
  std::uint32_t epoch_ = 0;
  std::int64_t completed_calls_ = 0;
};

}  // namespace kvstore
