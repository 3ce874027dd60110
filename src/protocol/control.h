#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/config.h"
#include "kvstore/options.h"
#include "kvstore/van.h"
#include "protocol/control.pb.h"

// Builds control messages, and converts between them and the types that the code uses. Every role
// calls these pure functions, on any thread.
namespace kvstore {

struct NodeId {
  Role role;
  int rank;

  auto operator<=>(const NodeId&) const = default;
};

proto::NodeId ToProto(NodeId id);
NodeId FromProto(const proto::NodeId& id);

// Returns text such as "worker 1".
std::string Describe(NodeId id);
// Returns text such as "worker 1 (host gpu7, pid 4242)".
std::string Describe(NodeId id, const proto::Node& node);
// Returns text such as "worker 1" or "workers 0-3, 7". `ranks` must ascend.
std::string DescribeRanks(Role role, const std::vector<int>& ranks);

// Why the job must end, and the node to look at first.
struct Failure {
  absl::Status status;
  std::optional<NodeId> culprit;
};

proto::Failure ToProto(const Failure& failure);
// The result's status is never OK, whatever the peer has sent.
Failure FromProto(const proto::Failure& failure);

proto::Settings ToProto(const std::string& optimizer, const Options& options);
Options OptionsOf(const proto::Settings& settings);

// The barrier tag of Load, the one collective call that the scheduler treats specially.
inline constexpr const char* kLoadTag = "Load()";

// Returns an empty reply, or a refusal if `status` is not OK.
proto::Control ReplyTo(std::uint64_t request_id, const absl::Status& status = absl::OkStatus());

Message Encode(const proto::Control& control);

}  // namespace kvstore
