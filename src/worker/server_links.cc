#include "worker/server_links.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "glog/logging.h"
#include "node/member.h"
#include "van/catalog.h"

namespace kvstore {
namespace {

// Little enough to stay in the cache between one process and the next.
constexpr std::uint64_t kShmWindow = std::uint64_t{1} << 20;
// Covers 1 ms of round trip at 16 Gbit/s, for each server.
constexpr std::uint64_t kNetworkWindow = std::uint64_t{2} << 20;

constexpr Duration kRetryPause = std::chrono::milliseconds(100);
// The servers are known to be listening: only name services and forwarders can still be on their
// way.
constexpr Duration kLongestConnect = std::chrono::seconds(60);

}  // namespace

ServerLinks::ServerLinks(const Config& config, const proto::Job& job, EventLoop& loop,
                         std::unique_ptr<Van> network)
    : config_(config), job_(job), loop_(loop), network_van_(loop.AddVan(std::move(network))) {
  if (config.shm) shm_van_ = loop.AddVan(MakeShmVan());
  for (const proto::Node& server : job.servers()) {
    links_.push_back({.shm = config.shm && !server.shm_address().empty()});
  }
}

void ServerLinks::KeepConnecting(Instant now) {
  for (int server = 0; server < std::ssize(links_); ++server) {
    if (!links_[server].peer && now >= links_[server].connect_at) Connect(server);
  }
  const Patience::Verdict verdict =
      patience_.Check(now, std::min(config_.timeout, kLongestConnect), Patience::kQuietAtStartUp);
  if (verdict == Patience::Verdict::kKeepWaiting) return;
  const auto missing =
      std::find_if(links_.begin(), links_.end(), [](const Link& link) { return !link.attached; });
  const auto server = static_cast<int>(missing - links_.begin());
  const std::string message = CannotReach(server, missing->error);
  LOG_IF(INFO, verdict == Patience::Verdict::kWarn) << "waiting to start: " << message;
  if (verdict == Patience::Verdict::kGiveUp) Fail(server, absl::UnavailableError(message));
}

void ServerLinks::Connect(int server) {
  Link& link = links_[server];
  const proto::Node& node = job_.servers(server);
  link.peer = link.shm ? loop_.Connect(shm_van_, node.shm_address())
                       : loop_.Connect(network_van_, node.address());
  server_at_[*link.peer] = server;
  proto::Control request;
  request.mutable_attach()->set_job_id(job_.id());
  request.mutable_attach()->set_worker(job_.rank());
  request.mutable_attach()->set_server(server);
  loop_.Request(*link.peer, request, [this, server](const absl::StatusOr<proto::Control>& reply) {
    if (!reply.ok()) {
      const std::string why(reply.status().message());
      return Fail(server, absl::FailedPreconditionError(CannotReach(server, why)));
    }
    links_[server].attached = true;
    ++attached_;
    patience_.NoteProgress(loop_.Now());
  });
}

void ServerLinks::OnLost(Peer peer, const absl::Status& reason, Instant now) {
  const auto entry = server_at_.extract(peer);
  if (!entry) return;
  const int server = entry.mapped();
  Link& link = links_[server];
  if (link.attached) {
    const std::string self = Describe(NodeId{Role::kWorker, job_.rank()});
    return Fail(server, LostConnection(self, NameOf(server), reason));
  }
  link.peer.reset();
  if (!std::exchange(link.shm, false)) {
    link.error = std::string(reason.message());
    link.connect_at = now + kRetryPause;
  }
}

std::optional<int> ServerLinks::ServerAt(Peer peer) const {
  const auto found = server_at_.find(peer);
  if (found == server_at_.end() || !links_[found->second].attached) return std::nullopt;
  return found->second;
}

std::vector<std::uint64_t> ServerLinks::Windows() const {
  std::vector<std::uint64_t> windows;
  windows.reserve(links_.size());
  for (const Link& link : links_) {
    windows.push_back(config_.queue_bytes.value_or(link.shm ? kShmWindow : kNetworkWindow));
  }
  return windows;
}

std::string ServerLinks::NameOf(int server) const {
  return Describe(NodeId{Role::kServer, server}, job_.servers(server));
}

std::string ServerLinks::CannotReach(int server, const std::string& why) const {
  return absl::StrFormat(
      "worker %d cannot reach %s at %s (%s). Give the server an address that workers can reach, "
      "with DMLC_NODE_HOST, DMLC_INTERFACE or KVSTORE_ADVERTISE.",
      job_.rank(), NameOf(server), job_.servers(server).address(), why);
}

void ServerLinks::Fail(int server, absl::Status status) {
  if (!failure_) failure_ = Failure{std::move(status), NodeId{Role::kServer, server}};
}

}  // namespace kvstore
