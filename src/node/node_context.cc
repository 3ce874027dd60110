#include "node/node_context.h"

#include <utility>

#include "base/status.h"
#include "glog/logging.h"

namespace kvstore {
namespace {

// Lanes check their waits a tick apart at most.
constexpr Duration kTimeToRepeat = 3 * Ticker::kPeriod;

NodeId IdOf(Role role, const SchedulerClient::Admission& admission) {
  return {role,
          admission.slot < 0 ? -1 : SlotOf(admission.map->proto(), role, admission.slot).rank()};
}

}  // namespace

NodeContext::NodeContext(const Config& job_config, Host& machine, SchedulerClient& client,
                         SchedulerClient::Admission admitted)
    : config(job_config),
      host(machine),
      scheduler_client(client),
      admission(std::move(admitted)),
      self(IdOf(config.role, admission)) {}

absl::Status NodeContext::OpenTimeline() {
  auto opened = Timeline::Open(config, self, scheduler_client.incarnation());
  if (!opened.ok()) {
    scheduler_client.Report({opened.status(), self});
    KV_RETURN_IF_ERROR(scheduler_client.ended()->Wait());
    return opened.status();
  }
  timeline = *std::move(opened);
  return absl::OkStatus();
}

void NodeContext::Warn(int lane, const std::string& message) {
  const std::lock_guard lock(mutex_);
  const Instant now = host.Now();
  if (lane != last_warner_ && now < quiet_until_) return;
  last_warner_ = lane;
  quiet_until_ = now + kTimeToRepeat;
  LOG(WARNING) << message;
}

}  // namespace kvstore
