#pragma once

#include <memory>
#include <optional>

#include "device/copier.h"
#include "node/lane.h"
#include "worker/control_requests.h"
#include "worker/pipeline.h"

namespace kvstore {

// Connects one lane's Pipeline to the servers, the GPUs and the clock, for a worker or a reader.
// Engine owns the lanes and reaches them through Post. All else runs on the lane's thread.
class ClientLane final : public Lane {
 public:
  // What the lanes tell their engine, each on its own thread.
  class Listener {
   public:
    virtual ~Listener() = default;
    // Called once, when the lane is attached to every server.
    virtual void OnConnected() = 0;
    virtual void OnMap(const JobMap& map) = 0;
    virtual void NoteStamp(std::uint64_t stamp) = 0;
    // The transfers come in the order in which they have ended in this lane.
    virtual void OnFinished(std::span<const std::shared_ptr<Transfer>> transfers) = 0;
  };

  // The references outlive this. For `staging`, see Copier.
  ClientLane(NodeContext& node, int index, Vans vans, BufferPool pool,
             const std::optional<BufferPool>& staging, Listener& listener);

  Pipeline& pipeline() { return *pipeline_; }
  // The request reaches the servers after all that the pipeline has sent so far.
  void Ask(proto::Control request, ControlRequests::Whom whom,
           std::shared_ptr<ControlRequests::Giver> giver);
  void StopWith(const absl::Status& status);
  // Call this once the vans are gone. Lets the GPUs' copies end, and drops all transfers and
  // requests. Returns why the lane has stopped, which is OK if it was told to.
  absl::Status Drain();

 private:
  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override;
  absl::Status OnBatch(Peer from, Batch&& batch, Instant now) override;
  Buffer Place(Peer from, std::string_view header, std::size_t size) override;
  void OnLost(Peer peer, const absl::Status& reason, Instant now) override;
  Instant OnTurn(Instant now) override;

  void OnLinkUp(ServerId server, std::uint64_t window) override;
  void OnLinkDown(ServerId server) override { pipeline_->OnLinkDown(server); }
  bool Awaits(ServerId server) override;
  std::string DescribeAwaited(ServerId server) override;

  void OnBadMap(const absl::Status& why) override { StopWith(why); }
  void OnMap(const std::shared_ptr<const JobMap>& next) override;
  void OnJobEnded(const absl::Status& outcome) override;

  void CheckRecall(Instant now);
  void CountSteps();
  void CarryOutEffects();

  Listener& listener_;
  ControlRequests requests_{loop_, links_};
  Copier copier_;
  std::optional<Pipeline> pipeline_;
  proto::NodeStats stats_;
  ProgressTimer recall_{loop_.Now()};
  bool connected_ = false;
  absl::Status outcome_;
};

}  // namespace kvstore
