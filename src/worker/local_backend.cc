#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/status.h"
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
  absl::Status Barrier() override { return health(); }
  absl::Status Broadcast(const NDArray& /*array*/, int /*root*/) override { return health(); }
  absl::Status Allreduce(const NDArray& /*array*/, ReduceOp /*op*/) override { return health(); }
  absl::Status Close() override { return health(); }
  void Abandon(const std::string& /*why*/) override {}

 private:
  struct Entry {
    std::shared_ptr<const KeySpec> spec;
    std::vector<Parameter> blocks;
  };

  void Run(const Call& call, const std::byte* source, std::byte* target) {
    const KeySpec& key = *call.key;
    std::vector<Parameter>& blocks = keys_.at(key.id()).blocks;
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
};

}  // namespace

std::unique_ptr<Backend> MakeLocalBackend(const Registry& registry) {
  return std::make_unique<LocalBackend>(registry);
}

}  // namespace kvstore
