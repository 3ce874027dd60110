#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "ndarray/access.h"
#include "node/member.h"
#include "updater/catalog.h"
#include "van/catalog.h"
#include "worker/backend.h"
#include "worker/engine.h"
#include "worker/server_memory.h"

namespace kvstore {
namespace {

constexpr const char* kJoin = "Join()";

// The distributed stores' steps that take several messages: starting, Init, collectives, closing.
class DistBackend final : public Backend {
 public:
  DistBackend(Config config, std::string type)
      : config_(std::move(config)), type_(std::move(type)), member_(config_) {}

  absl::Status Connect(const Registry& registry);

  int rank() const override { return job_.rank(); }
  int num_workers() const override { return config_.num_workers; }
  int num_servers() const override { return config_.num_servers; }
  absl::Status health() const override { return engine_->health(); }
  std::uint64_t newest_stamp() const override { return engine_->newest_stamp(); }

  absl::StatusOr<RuleTraits> CheckSettings(const proto::Settings& settings) override;
  absl::StatusOr<std::shared_ptr<const KeySpec>> Init(const KeySpec& key, const NDArray& value,
                                                      const RuleTraits& optimizer) override;

  absl::StatusOr<std::shared_ptr<Completion>> Start(const Call& call) override {
    // Asynchronous stores have no rounds to skip.
    if (call.op == Op::kSkip && !synchronous()) return Completion::All({});
    return engine_->Start(call);
  }
  absl::Status WaitAll() override { return engine_->WaitAll(); }

  absl::Status Join() override {
    const std::lock_guard lock(turn_);
    return Meet(kJoin).status();
  }
  absl::Status Barrier() override {
    const std::lock_guard lock(turn_);
    return Meet("Barrier()").status();
  }
  absl::Status Broadcast(const NDArray& array, int root) override;
  absl::Status Allreduce(const NDArray& array, ReduceOp op) override;

  absl::Status Close() override;
  void Abandon(const std::string& why) override;

 private:
  bool synchronous() const { return type_ != "dist_async"; }
  absl::StatusOr<proto::Meeting> Meet(const std::string& tag);
  absl::Status Exchange(const std::string& tag, const char* rule, Op op, const NDArray& array);
  absl::Status Run(const Call& call);
  absl::Status Leave();

  const Config config_;
  const std::string type_;
  Member member_;
  proto::Job job_;
  std::optional<Engine> engine_;

  // Init, collective calls and Close take turns.
  std::mutex turn_;
  std::uint32_t epoch_ = 0;
  std::optional<ServerMemory> memory_;
};

absl::Status DistBackend::Connect(const Registry& registry) {
  absl::StatusOr<std::unique_ptr<Van>> network = VanCatalog::MakeNetworkVan(registry, config_.van);
  KV_RETURN_IF_ERROR(network.status());
  proto::Hello hello;
  hello.set_store_type(type_);
  absl::StatusOr<proto::Job> job = member_.Join(std::move(hello));
  KV_RETURN_IF_ERROR(job.status());
  job_ = *std::move(job);
  const absl::StatusOr<ShardMap> map = ShardMap::FromProto(job_.shard_map(), job_.servers_size());
  KV_RETURN_IF_ERROR(map.status());
  memory_.emplace(job_, *map, synchronous() ? config_.num_workers - 1 : 0);
  engine_.emplace(config_, job_, *map, member_, *std::move(network));
  return engine_->Connect();
}

absl::StatusOr<RuleTraits> DistBackend::CheckSettings(const proto::Settings& settings) {
  proto::Control request;
  *request.mutable_check_settings() = settings;
  const auto replies = engine_->Ask(request);
  KV_RETURN_IF_ERROR(replies.status());
  for (const proto::Control& reply : *replies) engine_->NoteStamp(reply.traits().newest_stamp());
  const proto::Traits& traits = replies->front().traits();
  return RuleTraits{.whole_tensor = traits.whole_tensor(),
                    .accepts_integers = traits.accepts_integers(),
                    .has_learning_rate = traits.has_learning_rate(),
                    .num_states = traits.num_states()};
}

absl::StatusOr<std::shared_ptr<const KeySpec>> DistBackend::Init(const KeySpec& key,
                                                                 const NDArray& value,
                                                                 const RuleTraits& optimizer) {
  const std::lock_guard lock(turn_);
  const absl::StatusOr<ServerMemory::Needs> needs = memory_->With(key, optimizer);
  KV_RETURN_IF_ERROR(needs.status());
  proto::Control request;
  *request.mutable_declare()->mutable_key() = key.ToProto();
  request.mutable_declare()->set_epoch(epoch_);
  const auto replies = engine_->Ask(request);
  KV_RETURN_IF_ERROR(replies.status());
  absl::StatusOr<KeySpec> stored = KeySpec::FromProto(replies->front().declared().key());
  KV_RETURN_IF_ERROR(stored.status());
  KV_RETURN_IF_ERROR(stored->CheckSameKey(key));
  memory_->Accept(*needs);

  const auto spec = std::make_shared<const KeySpec>(*std::move(stored));
  if (std::any_of(replies->begin(), replies->end(),
                  [](const proto::Control& reply) { return reply.declared().needs_value(); })) {
    KV_RETURN_IF_ERROR(Run({.key = spec, .op = Op::kInit, .source = &value}));
  }
  return spec;
}

absl::StatusOr<proto::Meeting> DistBackend::Meet(const std::string& tag) {
  while (true) {
    KV_RETURN_IF_ERROR(engine_->SitOut(/*for_good=*/false));
    absl::StatusOr<proto::Meeting> meeting =
        member_.Barrier(static_cast<std::uint32_t>(Role::kWorker), tag);
    if (!meeting.ok()) return engine_->AwaitStop();
    engine_->Resume();
    ++epoch_;
    // Settings made from here on are newer than any that a worker made before the meeting.
    engine_->NoteStamp(std::uint64_t{epoch_} << 32);

    const auto& calls = meeting->calls();
    if (tag == kJoin || calls.size() == 1) return meeting;
    // Workers that only joined go on, and have yet to make this call.
    if (std::any_of(calls.begin(), calls.end(),
                    [](const auto& call) { return call.tag() == kJoin; })) {
      continue;
    }
    const auto describe = [](std::string* out, const proto::Meeting::Call& call) {
      absl::StrAppend(out, Describe(FromProto(call.first_caller())), " called ", call.tag());
    };
    return absl::FailedPreconditionError(
        absl::StrJoin(calls, ", but ", describe) +
        ". Make the same collective calls, in the same order, on every worker.");
  }
}

absl::Status DistBackend::Broadcast(const NDArray& array, int root) {
  const std::string tag =
      absl::StrFormat("Broadcast(%s, root %d)", Describe(array.dtype(), array.shape()), root);
  const std::lock_guard lock(turn_);
  const absl::StatusOr<proto::Meeting> meeting = Meet(tag);
  KV_RETURN_IF_ERROR(meeting.status());
  const auto& departed = meeting->departed_workers();
  if (std::find(departed.begin(), departed.end(), root) != departed.end()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s: worker %d has closed. Choose a root that is still in the job.", tag, root));
  }
  return Exchange(tag, "assign", rank() == root ? Op::kPush : Op::kSkipPull, array);
}

absl::Status DistBackend::Allreduce(const NDArray& array, ReduceOp op) {
  static constexpr std::array<std::pair<const char*, const char*>, 3> kNameAndRule = {
      {{"sum", "assign"}, {"min", kMinRule}, {"max", kMaxRule}}};
  const auto [name, rule] = kNameAndRule.at(static_cast<std::size_t>(op));
  const std::string tag =
      absl::StrFormat("Allreduce(%s, %s)", Describe(array.dtype(), array.shape()), name);
  const std::lock_guard lock(turn_);
  KV_RETURN_IF_ERROR(Meet(tag).status());
  return Exchange(tag, rule, Op::kPushPull, array);
}

// One synchronous round on the scratch key.
absl::Status DistBackend::Exchange(const std::string& tag, const char* rule, Op op,
                                   const NDArray& array) {
  const absl::StatusOr<KeySpec> key = KeySpec::For(tag, array, /*unsplit=*/false);
  KV_RETURN_IF_ERROR(key.status());
  proto::Control declaration;
  *declaration.mutable_collective()->mutable_key() = key->ToProto();
  declaration.mutable_collective()->set_epoch(epoch_);
  engine_->Tell(std::move(declaration));

  Call call{.key = std::make_shared<KeySpec>(key->AsCollective()), .op = op};
  if (Pushes(op)) {
    call.source = &array;
    call.settings =
        std::make_shared<WireSettings>(WireSettings{ToProto(rule, {}).SerializeAsString()});
  }
  if (Pulls(op)) call.target = &array;
  return Run(call);
}

absl::Status DistBackend::Run(const Call& call) {
  const auto done = engine_->Start(call);
  KV_RETURN_IF_ERROR(done.status());
  return (*done)->Wait();
}

absl::Status DistBackend::Close() {
  const std::lock_guard lock(turn_);
  const absl::Status left = Leave();
  engine_->Stop();
  KV_RETURN_IF_ERROR(left);
  return member_.Leave();
}

absl::Status DistBackend::Leave() {
  KV_RETURN_IF_ERROR(engine_->SitOut(/*for_good=*/true));
  proto::Control goodbye;
  goodbye.mutable_goodbye();
  return engine_->Ask(goodbye).status();
}

void DistBackend::Abandon(const std::string& why) {
  const NodeId self{Role::kWorker, rank()};
  member_.Report({absl::AbortedError(Describe(self) + " " + why), self});
  member_.ended()->Wait().IgnoreError();
  engine_->Stop();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeDistBackend(const std::string& type,
                                                         const Registry& registry,
                                                         const Options& variables) {
  absl::StatusOr<Config> config = ReadConfig(variables);
  KV_RETURN_IF_ERROR(config.status());
  if (config->role != Role::kWorker) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "DMLC_ROLE is %s, and only a worker creates a store. Start the program with "
        "`if (kvstore::RunServiceRole()) return 0;`, or run kvstored in this role.",
        NameOf(config->role)));
  }
  auto backend = std::make_unique<DistBackend>(*std::move(config), type);
  KV_RETURN_IF_ERROR(backend->Connect(registry));
  return backend;
}

}  // namespace kvstore
