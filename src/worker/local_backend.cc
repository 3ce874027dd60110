#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/status.h"
#include "checkpoint/restore.h"
#include "ndarray/access.h"
#include "node/rule_cache.h"
#include "updater/parameter.h"
#include "worker/backend.h"

namespace kvstore {
namespace {

// Does each call on the caller's thread. Keys are cut into the same blocks as on servers, so that
// an updater which works here works there.
class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(const Registry& registry) : rules_(registry) {
    succeeded_->Finish(absl::OkStatus());
  }

  int rank() const override { return 0; }
  int num_workers() const override { return 1; }
  int num_servers() const override { return 0; }
  bool restarted() const override { return false; }
  std::size_t block_bytes() const override { return KeySpec::kBlockBytes; }
  std::uint64_t newest_stamp() const override { return 0; }

  absl::Status health() const override {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  absl::StatusOr<RuleTraits> CheckSettings(const proto::Settings& settings) override {
    const std::lock_guard lock(mutex_);
    const auto bound = rules_.Bind(settings.SerializeAsString());
    KV_RETURN_IF_ERROR(bound.status());
    return (*bound)->rule->traits();
  }

  absl::StatusOr<std::shared_ptr<const KeySpec>> Init(const KeySpec& key, const NDArray& value,
                                                      const RuleTraits& /*optimizer*/) override {
    const std::byte* initial = ArrayAccess::Acquire(value, Access::kRead);
    const std::lock_guard lock(mutex_);
    if (const auto found = keys_.find(key.id()); found != keys_.end()) {
      KV_RETURN_IF_ERROR(found->second.spec->CheckSameKey(key));
      return found->second.spec;
    }
    Entry entry{.spec = std::make_shared<KeySpec>(key)};
    for (std::uint32_t block = 0; block < key.num_blocks(); ++block) {
      entry.blocks.emplace_back(key.dtype(), key.ElementCount(block),
                                initial + key.ByteOffset(block), pool_);
    }
    return keys_.emplace(key.id(), std::move(entry)).first->second.spec;
  }

  absl::StatusOr<std::shared_ptr<Completion>> Start(const Call& call) override {
    const std::byte* source =
        call.source != nullptr ? ArrayAccess::Acquire(*call.source, Access::kRead) : nullptr;
    std::byte* target =
        call.target != nullptr ? ArrayAccess::Acquire(*call.target, Access::kWrite) : nullptr;
    const std::lock_guard lock(mutex_);
    KV_RETURN_IF_ERROR(failure_);
    // Some blocks may have been updated, so a failure is for good.
    failure_ = Catching([&] { Run(call, source, target); });
    KV_RETURN_IF_ERROR(failure_);
    return succeeded_;
  }

  absl::Status WaitAll() override { return health(); }
  absl::Status Join() override { return health(); }
  absl::Status Barrier() override {
    const std::lock_guard lock(mutex_);
    ++collective_calls_;
    return failure_;
  }
  absl::Status Broadcast(const NDArray& /*array*/, int /*root*/) override { return Barrier(); }
  absl::Status Allreduce(const NDArray& /*array*/, ReduceOp /*op*/) override { return Barrier(); }

  absl::StatusOr<ResumePoint> Resume(
      const std::vector<std::shared_ptr<const KeySpec>>& keys) override {
    const std::lock_guard lock(mutex_);
    std::vector<std::uint64_t> steps(keys.size());
    std::ranges::transform(keys, steps.begin(),
                           [&](const auto& key) { return keys_.at(key->id()).rounds; });
    KV_RETURN_IF_ERROR(CheckInStep(keys, steps));
    return ResumePoint{steps.empty() ? 0 : static_cast<std::int64_t>(steps.front()),
                       collective_calls_};
  }

  absl::StatusOr<bool> Save(const std::string& path, const std::string& blob,
                            std::int64_t step) override {
    const std::lock_guard lock(mutex_);
    if (step == 0) ++collective_calls_;
    std::vector<SavedBlock> blocks;
    for (const auto& [id, key] : keys_) {
      for (std::uint32_t block = 0; block < key.blocks.size(); ++block) {
        blocks.push_back({key.spec, block, key.blocks[block].image(), key.rounds});
      }
    }
    const absl::StatusOr<std::string> folder = BeginSave(path);
    KV_RETURN_IF_ERROR(folder.status());
    const absl::StatusOr<std::string> receipt = WritePart(path, *folder, 0, blocks, {});
    absl::Status saved =
        receipt.ok() ? PublishSave(path, *folder, {*receipt}, blob) : receipt.status();
    if (saved.ok()) return true;
    DiscardSave(path, *folder);
    return saved;
  }

  absl::StatusOr<std::string> Load(const std::string& path) override {
    const std::lock_guard lock(mutex_);
    ++collective_calls_;
    const absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(path);
    KV_RETURN_IF_ERROR(checkpoint.status());
    std::vector<std::shared_ptr<const KeySpec>> existing;
    existing.reserve(keys_.size());
    for (const auto& [id, key] : keys_) existing.push_back(key.spec);
    std::unordered_map<KeyId, Entry> loaded;
    const auto take = [&](SavedBlock saved) {
      Entry& key =
          loaded.try_emplace(saved.key->id(), Entry{saved.key, {}, saved.rounds}).first->second;
      key.blocks.emplace_back(key.spec->dtype(), key.spec->ElementCount(saved.block),
                              std::move(saved.image), pool_);
      return true;
    };
    KV_RETURN_IF_ERROR(
        ReadBlocks(*checkpoint, existing, [](KeyId, std::uint32_t) { return true; }, take));
    for (auto& [id, key] : loaded) keys_[id] = std::move(key);
    return checkpoint->blob();
  }

  absl::Status Close() override { return health(); }
  void Abandon(const std::string& /*why*/) override {}

 private:
  struct Entry {
    std::shared_ptr<const KeySpec> spec;
    std::vector<Parameter> blocks;
    std::uint64_t rounds = 0;
  };

  void Run(const Call& call, const std::byte* source, std::byte* target) {
    const KeySpec& key = *call.key;
    std::vector<Parameter>& blocks = keys_.at(key.id()).blocks;
    if (EntersRound(call.op)) ++keys_.at(key.id()).rounds;
    const auto settings =
        Pushes(call.op) ? ValueOrThrow(rules_.Bind(call.settings->encoded)) : nullptr;
    for (std::uint32_t block = 0; block < key.num_blocks(); ++block) {
      if (settings) {
        const std::byte* gradient = source + key.ByteOffset(block);
        const BlockInfo info{key.name(), key.shape(), key.ElementOffset(block)};
        ThrowIfError(blocks[block].Update(*settings->rule, info, {&gradient, 1}));
      }
      if (Pulls(call.op)) {
        const Buffer& value = blocks[block].value();
        std::copy_n(value.data, value.size, target + key.ByteOffset(block));
      }
    }
  }

  const std::shared_ptr<Completion> succeeded_ = std::make_shared<Completion>();
  mutable std::mutex mutex_;
  absl::Status failure_;
  BufferPool pool_;
  RuleCache rules_;
  std::unordered_map<KeyId, Entry> keys_;
  std::int64_t collective_calls_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeLocalBackend(const Registry& registry) {
  return std::make_unique<LocalBackend>(registry);
}

}  // namespace kvstore
