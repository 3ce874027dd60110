#include "server/server.h"

#include <unistd.h>

#include <future>
#include <map>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"
#include "node/event_loop.h"
#include "node/listen.h"
#include "node/member.h"
#include "node/ticker.h"
#include "server/shard_store.h"
#include "van/catalog.h"

namespace kvstore {
namespace {

constexpr Duration kTimeToStop = std::chrono::seconds(2);

std::uint64_t PhysicalMemory() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) *
         static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

// Connects a ShardStore to the workers, the clock and the log.
class Server final : private EventLoop::Handler {
 public:
  explicit Server(const Config& config) : config_(config), member_(config) {}

  absl::Status Join(const Registry& registry);
  // Until the job ends.
  void Serve();
  const std::shared_ptr<Completion>& ended() const { return member_.ended(); }

 private:
  absl::Status OnControl(Peer from, const proto::Control& message, Instant now) override;
  absl::Status OnBatch(Peer from, Batch batch, Instant now) override;
  Buffer Place(Peer from, std::string_view header, std::size_t size) override;
  void OnLost(Peer peer, const absl::Status& reason, Instant now) override;
  Instant OnTurn(Instant now) override;

  absl::Status Attach(Peer from, const proto::Attach& attach);
  void CarryOutEffects();
  NodeId self() const { return {Role::kServer, job_.rank()}; }

  const Config config_;
  Member member_;
  proto::Job job_;
  EventLoop loop_{EventLoop::kDataPathSpin};
  std::optional<std::size_t> shm_van_;
  Ticker ticker_;
  std::optional<ShardStore> store_;
  // Workers that have attached and not said goodbye.
  std::map<Peer, int> rank_of_;
  std::vector<std::optional<Peer>> peer_of_;
  int attached_ = 0;
  int attached_by_shm_ = 0;
  bool failed_ = false;
};

absl::Status Server::Join(const Registry& registry) {
  absl::StatusOr<std::unique_ptr<Van>> network = VanCatalog::MakeNetworkVan(registry, config_.van);
  KV_RETURN_IF_ERROR(network.status());
  const absl::StatusOr<Listening> listening = Listen(**network, config_);
  KV_RETURN_IF_ERROR(listening.status());
  loop_.AddVan(*std::move(network));

  proto::Hello hello;
  proto::Node& node = *hello.mutable_node();
  node.set_address(listening->advertised);
  node.set_memory(config_.server_memory.value_or(PhysicalMemory()));
  if (config_.shm) {
    std::unique_ptr<Van> shm = MakeShmVan();
    node.set_shm_address(shm->Listen(""));
    shm_van_ = loop_.AddVan(std::move(shm));
  }
  LOG(INFO) << "server listens at " << listening->bound << " and advertises "
            << listening->advertised << " (van " << config_.van << ")";

  absl::StatusOr<proto::Job> job = member_.Join(std::move(hello));
  KV_RETURN_IF_ERROR(job.status());
  job_ = *std::move(job);
  absl::StatusOr<ShardMap> map = ShardMap::FromProto(job_.shard_map(), config_.num_servers);
  KV_RETURN_IF_ERROR(map.status());
  store_.emplace(ShardOptions{.server = job_.rank(),
                              .num_workers = config_.num_workers,
                              .synchronous = job_.store_type() != "dist_async",
                              .map = *std::move(map),
                              .timeout = config_.timeout},
                 registry);
  peer_of_.resize(config_.num_workers);
  return absl::OkStatus();
}

void Server::Serve() {
  ended()->OnDone([this, mailbox = loop_.mailbox()](const absl::Status& /*outcome*/) {
    mailbox->Post([this] { loop_.Stop(); });
  });
  const absl::Status status = loop_.Run(*this);
  if (!status.ok()) member_.Report({WithContext(status, Describe(self())), self()});
}

absl::Status Server::OnControl(Peer from, const proto::Control& message, Instant now) {
  if (message.has_attach()) {
    loop_.Send(from, ReplyTo(message.request_id(), Attach(from, message.attach())));
    return absl::OkStatus();
  }
  const auto worker = rank_of_.find(from);
  if (worker == rank_of_.end()) return absl::InvalidArgumentError("its sender is not in the job");
  if (message.has_goodbye()) {
    rank_of_.erase(worker);
    loop_.Send(from, ReplyTo(message.request_id()));
    return absl::OkStatus();
  }
  return store_->OnControl(worker->second, message, now);
}

absl::Status Server::Attach(Peer from, const proto::Attach& attach) {
  if (attach.job_id() != job_.id()) {
    return absl::FailedPreconditionError("a server of another job is at that address");
  }
  if (attach.server() != job_.rank()) {
    return absl::FailedPreconditionError(Describe(self()) + " is at that address");
  }
  const int rank = attach.worker();
  if (rank < 0 || rank >= config_.num_workers || peer_of_[rank] || rank_of_.contains(from)) {
    return absl::FailedPreconditionError(absl::StrFormat("rank %d is not free there", rank));
  }
  rank_of_[from] = rank;
  peer_of_[rank] = from;
  if (from.van == shm_van_) ++attached_by_shm_;
  LOG_IF(INFO, ++attached_ == config_.num_workers)
      << Describe(self()) << " serves " << attached_ << " worker(s), " << attached_by_shm_
      << " through shared memory";
  return absl::OkStatus();
}

absl::Status Server::OnBatch(Peer from, Batch batch, Instant now) {
  const auto worker = rank_of_.find(from);
  if (worker == rank_of_.end()) return absl::InvalidArgumentError("its sender is not in the job");
  if (failed_) return absl::OkStatus();
  KV_RETURN_IF_ERROR(store_->OnBatch(worker->second, std::move(batch), now));
  // At once, while the new weights are still in the cache.
  CarryOutEffects();
  return absl::OkStatus();
}

Buffer Server::Place(Peer from, std::string_view header, std::size_t size) {
  return rank_of_.contains(from) ? store_->Place(header, size) : Buffer{};
}

void Server::OnLost(Peer peer, const absl::Status& reason, Instant /*now*/) {
  const auto worker = rank_of_.extract(peer);
  if (!worker) return;
  const NodeId lost{Role::kWorker, worker.mapped()};
  member_.ReportLostPeer({LostConnection(Describe(self()), Describe(lost), reason), lost});
}

Instant Server::OnTurn(Instant now) {
  if (ticker_.Due(now)) store_->CheckStalls(now);
  const std::optional<Instant> next_parking = store_->Park(now);
  store_->Flush();
  CarryOutEffects();
  return std::min(ticker_.next(), next_parking.value_or(Instant::max()));
}

void Server::CarryOutEffects() {
  ShardEffects& effects = store_->effects();
  if (effects.failure && !std::exchange(failed_, true)) member_.Report(*effects.failure);
  for (const std::string& warning : effects.warnings) LOG(WARNING) << warning;
  effects.warnings.clear();
  // After a failed update, a block's value is in doubt and must not be read.
  if (!failed_) {
    for (auto& [rank, message] : effects.messages) loop_.Send(*peer_of_[rank], std::move(message));
  }
  effects.messages.clear();
}

}  // namespace

absl::Status RunServer(const Config& config, const Registry& registry) {
  const auto server = std::make_shared<Server>(config);
  KV_RETURN_IF_ERROR(server->Join(registry));

  // On its own thread, so that a user's updater that never returns cannot keep the caller.
  std::packaged_task<void()> serve([server] { server->Serve(); });
  const std::future<void> stopped = serve.get_future();
  std::thread thread(std::move(serve));
  const absl::Status outcome = server->ended()->Wait();
  if (stopped.wait_for(kTimeToStop) == std::future_status::ready) {
    thread.join();
  } else {
    LOG(ERROR) << "the job has ended, but an update is still running. Look for an endless loop in "
                  "the updater.";
    thread.detach();
  }
  return outcome;
}

}  // namespace kvstore
