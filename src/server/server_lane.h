#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "node/lane.h"
#include "server/checkpoint_service.h"
#include "server/shard_store.h"

namespace kvstore {

// Connects one lane's ShardStore to its clients, the other servers, the scheduler, the clock and
// the log. Lane 0 also does what a server does once: it takes the requests for checkpoints, and
// notices that the job has abandoned it. RunServer makes the lanes, and each is then used only on
// its own thread.
class ServerLane final : public Lane {
 public:
  // The references outlive this.
  ServerLane(NodeContext& node, int index, Vans vans, const Registry& registry, BufferPool pool,
             std::shared_ptr<MemoryAccount> account, CheckpointService& checkpoints);

 private:
  struct Caller {
    Peer peer;
    Role role;
    std::uint64_t incarnation;
  };

  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override;
  absl::Status OnBatch(Peer from, Batch&& batch, Instant now) override;
  Buffer Place(Peer from, std::string_view header, std::size_t size) override;
  void OnLost(Peer peer, const absl::Status& reason, Instant now) override;
  Instant OnTurn(Instant now) override;

  void OnLinkUp(ServerId server, std::uint64_t window) override;
  void OnLinkDown(ServerId server) override;
  bool Awaits(ServerId server) override { return store_.replicator().Awaits(server); }
  std::string DescribeAwaited(ServerId /*server*/) override { return "its copy of a block"; }

  bool WantsMap(const JobMap& next) override;
  void OnBadMap(const absl::Status& /*why*/) override { failed_ = true; }
  void OnMap(const std::shared_ptr<const JobMap>& next) override;
  void OnJobEnded(const absl::Status& outcome) override;

  absl::Status Attach(Peer from, const proto::Attach& attach, Instant now);
  void LogOnceAllWorkersAttached();
  void Disconnect(SessionId session, Instant now);
  void CheckAbandoned(Instant now);
  bool HasCaller(Role role) const;
  void CarryOutEffects();

  const ServerId id_;
  ShardStore store_;
  CheckpointService& checkpoints_;

  std::map<SessionId, Caller> callers_;
  std::map<Peer, SessionId> session_at_;
  // By incarnation, the number of each worker's and server's newest attempt to connect.
  std::map<std::uint64_t, std::uint64_t> last_attempt_;
  bool logged_workers_ = false;
  RareLog refusals_{kRefusedConnection};
  // Runs while this server has neither a worker nor a scheduler.
  ProgressTimer alone_;
  bool failed_ = false;
  // Set when the job has ended well: until then, the lane waits for its readers to disconnect.
  std::optional<Instant> stop_by_;
};

}  // namespace kvstore
