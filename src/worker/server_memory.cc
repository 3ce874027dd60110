#include "worker/server_memory.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "ndarray/element.h"
#include "protocol/control.h"

namespace kvstore {
namespace {

double Mebibytes(std::uint64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

}  // namespace

ServerMemory::ServerMemory(const proto::Job& job, ShardMap map, int parked_pushes)
    : job_(job), map_(std::move(map)), parked_pushes_(parked_pushes), needs_(job.servers_size()) {}

absl::StatusOr<ServerMemory::Needs> ServerMemory::With(const KeySpec& key,
                                                       const RuleTraits& optimizer) const {
  const DType compute = ComputeDType(key.dtype());
  const int master = compute != key.dtype() ? 1 : 0;
  const std::uint64_t per_element = SizeOf(key.dtype()) * (1 + parked_pushes_) +
                                    SizeOf(compute) * (master + optimizer.num_states);
  Needs needs = needs_;
  for (std::uint32_t block = 0; block < key.num_blocks(); ++block) {
    needs[map_.ServerOf(key.id(), block)] += per_element * key.ElementCount(block);
  }
  for (int server = 0; server < job_.servers_size(); ++server) {
    const proto::Node& node = job_.servers(server);
    if (needs[server] <= node.memory()) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s does not fit: with it, %s could need %.1f MiB for values, optimizer state and %d "
        "waiting push(es) of each key, and has %.1f MiB. Add servers, or raise "
        "KVSTORE_SERVER_MEMORY there.",
        key.Label(), Describe(NodeId{Role::kServer, server}, node), Mebibytes(needs[server]),
        parked_pushes_, Mebibytes(node.memory())));
  }
  return needs;
}

}  // namespace kvstore
