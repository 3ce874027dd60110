#include "worker/server_memory.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/memory_limits.h"
#include "protocol/memory_budget.h"

namespace kvstore {
namespace {

constexpr const char* kRemedy = "Add servers, or give them more memory.";

}  // namespace

ServerMemory::ServerMemory(std::shared_ptr<const JobMap> map)
    : map_(std::move(map)), by_server_(map_->proto().servers_size()) {
  for (const ServerId server : LiveServers(map_->proto()))
    budgets_.emplace(server, MemoryBudget::Of(map_->proto(), map_->server(server).node()));
}

void ServerMemory::Add(const KeySpec& key) {
  working_ = std::max(working_, WorkingCharge(key));
  for (std::uint32_t block = 0; block < key.num_blocks(); ++block) {
    const std::int64_t copy =
        key.table() != nullptr
            ? PartitionCharge(*map_, BytesFromWire(key.table()->max_bytes) / key.num_blocks())
            : DenseCharge(*map_, key, block, key.planned_states());
    const std::int64_t waiting = WaitingCharge(*map_, key, block);
    const auto [primary, backup, joining] = map_->CopiesOf(key.id(), block);
    for (const ServerId server : {primary, backup, joining}) {
      if (server != kNoServer) by_server_[server] += copy + (server == primary ? waiting : 0);
    }
    one_copy_ += copy;
    waiting_ += waiting;
  }
}

absl::Status ServerMemory::CheckCapacity(const std::string& what) const {
  for (const auto& [server, budget] : budgets_) {
    if (NeedOf(server) <= budget.capacity) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s does not fit: with it, %s could need %s for values, optimizer state, backups and "
        "pushes that wait for their round, but %s. %s",
        what, Describe(Role::kServer, map_->server(server)), FormatMebibytes(NeedOf(server)),
        budget.Describe(), kRemedy));
  }
  return absl::OkStatus();
}

ServerMemory::Rooms ServerMemory::RoomsIn(std::span<const proto::Control> replies) const {
  Rooms answers;
  for (const proto::Control& reply : replies) {
    const ServerId server = reply.room().server();
    if (!reply.has_room() || !budgets_.contains(server)) continue;
    // A lane that answers later may count what another worker has reserved for the same purpose.
    answers[server].room =
        std::max(answers[server].room, std::min(reply.room().room(), kNoMemoryLimit));
    answers[server].needed += BytesFromWire(reply.room().needed());
  }
  return answers;
}

absl::Status ServerMemory::CheckRoom(const std::string& what, const Rooms& rooms,
                                     const ServerMemory* freed) const {
  for (const auto& [server, answer] : rooms) {
    const std::int64_t needed =
        answer.needed + NeedOf(server) - (freed != nullptr ? freed->NeedOf(server) : 0);
    const MemoryBudget& budget = budgets_.at(server);
    if (needed <= std::max<std::int64_t>(answer.room + budget.tolerance(), 0)) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s does not fit: %s would need %s more and has room for %s, since %s. %s", what,
        Describe(Role::kServer, map_->server(server)), FormatMebibytes(needed),
        FormatMebibytes(std::max<std::int64_t>(answer.room, 0)), budget.Describe(), kRemedy));
  }
  return absl::OkStatus();
}

absl::Status ServerMemory::CheckSurvivesADeath() const {
  const std::int64_t survivors = std::ssize(budgets_) - 1;
  if (survivors == 0 || map_->proto().replicas() == 1) return absl::OkStatus();
  const std::int64_t share =
      (std::min<std::int64_t>(survivors, 2) * one_copy_ + waiting_) / survivors + working_;
  for (const auto& [server, budget] : budgets_) {
    if (share <= budget.capacity) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the keys fit, but leave no room for a rebuild: after another server's death, %s could "
        "need %s, but %s. Some shards would then keep one copy until a replacement came.",
        Describe(Role::kServer, map_->server(server)), FormatMebibytes(share), budget.Describe()));
  }
  return absl::OkStatus();
}

}  // namespace kvstore
