#include "node/node_context.h"

#include <utility>

#include "glog/logging.h"

namespace kvstore {
namespace {

// Lanes check their waits a tick apart at most.
constexpr Duration kTimeToRepeat = 3 * Ticker::kPeriod;

NodeId IdOf(Role role, const Member::Admission& admission) {
  return {role,
          admission.seat < 0 ? -1 : SeatOf(admission.map->proto(), role, admission.seat).rank()};
}

}  // namespace

NodeContext::NodeContext(const Config& job_config, Host& machine, Member& tie,
                         Member::Admission admitted)
    : config(job_config),
      host(machine),
      member(tie),
      admission(std::move(admitted)),
      self(IdOf(config.role, admission)) {}

absl::Status NodeContext::OpenTimeline() {
  auto opened = Timeline::Open(config, self, member.incarnation());
  if (!opened.ok()) return member.FailToStart(opened.status(), self);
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
