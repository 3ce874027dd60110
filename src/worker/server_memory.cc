#include "worker/server_memory.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "ndarray/element.h"
#include "protocol/control.h"
#include "protocol/memory_budget.h"

namespace kvstore {
namespace {

double Mebibytes(std::uint64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

}  // namespace

ServerMemory::ServerMemory(std::shared_ptr<const JobMap> map, int parked_pushes)
    : map_(std::move(map)),
      parked_pushes_(parked_pushes),
      needs_{std::vector<std::uint64_t>(map_->proto().servers_size())} {}

absl::StatusOr<ServerMemory::Needs> ServerMemory::With(const KeySpec& key,
                                                       const RuleTraits& optimizer) const {
  const DType compute = ComputeDType(key.dtype());
  const int master = compute != key.dtype() ? 1 : 0;
  const std::uint64_t per_copy =
      SizeOf(key.dtype()) + SizeOf(compute) * (master + optimizer.num_states);
  Needs needs = needs_;
  for (std::uint32_t block = 0; block < key.num_blocks(); ++block) {
    const Copies copies = map_->CopiesOf(key.id(), block);
    // Only a table with a limit has a known size.
    const std::uint64_t copy = key.table() != nullptr ? key.table()->max_bytes / key.num_blocks()
                                                      : per_copy * key.ElementCount(block);
    const std::uint64_t parked = key.ByteCount(block) * parked_pushes_;
    needs.by_server[copies.primary] += copy + parked;
    if (copies.backup != kNoServer) needs.by_server[copies.backup] += copy;
    needs.one_copy += copy;
    needs.parked += parked;
  }
  for (const ServerId server : LiveServers(map_->proto())) {
    const std::uint64_t limit = MemoryBudget::Of(map_->proto(), map_->server(server).node()).limit;
    if (needs.by_server[server] <= limit) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s does not fit: with it, %s could need %.1f MiB for values, optimizer "
        "state, backups and %d waiting push(es) of each key, and has %.1f MiB. Add servers, or "
        "raise KVSTORE_SERVER_MEMORY there.",
        key.Label(), Describe(Role::kServer, map_->server(server)),
        Mebibytes(needs.by_server[server]), parked_pushes_, Mebibytes(limit)));
  }
  return needs;
}

absl::Status ServerMemory::CheckSurvivesADeath() const {
  const std::vector<ServerId> servers = LiveServers(map_->proto());
  const std::uint64_t survivors = servers.size() - 1;
  if (survivors == 0 || map_->proto().replicas() == 1) return absl::OkStatus();
  const std::uint64_t copies = std::min<std::uint64_t>(survivors, 2);
  const std::uint64_t share = (copies * needs_.one_copy + needs_.parked) / survivors;
  for (const ServerId server : servers) {
    const proto::Seat& seat = map_->server(server);
    const std::uint64_t limit = MemoryBudget::Of(map_->proto(), seat.node()).limit;
    if (share <= limit) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the keys fit, but leave no room for a failover: after another server's death, %s could "
        "need %.1f MiB, and has %.1f MiB. Add a server, or give them more memory.",
        Describe(Role::kServer, seat), Mebibytes(share), Mebibytes(limit)));
  }
  return absl::OkStatus();
}

}  // namespace kvstore
