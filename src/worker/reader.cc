#include "kvstore/reader.h"

#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/job_file.h"
#include "base/status.h"
#include "worker/client.h"
#include "worker/key_table.h"
#include "worker/list_keys.h"

namespace kvstore {

class Reader::Impl {
 public:
  Impl(Config config, const Registry& registry, Host& host)
      : client(std::move(config), host, registry, "") {}

  std::map<std::string, std::shared_ptr<const KeySpec>> FetchKeys() {
    ThrowIfError(CheckMayBlock());
    std::map<std::string, std::shared_ptr<const KeySpec>> listed;
    ListKeys(*client.engine, [&](const proto::Key& key) {
      listed[key.name()] = std::make_shared<KeySpec>(ValueOrThrow(KeySpec::FromProto(key)));
    });
    const std::lock_guard lock(mutex_);
    for (const auto& [name, key] : listed) keys_.Add(key);
    return listed;
  }

  Call MakePull(const std::string& key, const NDArray& out, std::span<const NDArray> ids = {}) {
    ThrowIfError(client.engine->health());
    std::unique_lock lock(mutex_);
    if (!keys_.Find(key)) {
      lock.unlock();
      if (!FetchKeys().contains(key)) {
        throw Error(ErrorCode::kNotFound,
                    "the job has no key '" + key +
                        "'. Keys() lists those that its workers have made so far.");
      }
      lock.lock();
    }
    Call call{.op = ids.empty() ? Op::kPull : Op::kPullRows, .targets = One(out), .ids = ids};
    keys_.Complete(key, call);
    return call;
  }

  Call MakeWholePull(const std::string& key, const NDArray& out) {
    ThrowIfError(CheckMayBlock());
    Call call = MakePull(key, out);
    if (call.key->num_blocks() == 1) return call;
    throw Error(ErrorCode::kFailedPrecondition,
                call.key->Label() +
                    " is split into blocks, and has no one version. Use Pull, or pass "
                    "{.unsplit = true} to its Init on worker 0.");
  }

  std::int64_t VersionAfter(Call call) {
    ThrowIfError(client.Run({&call, 1}));
    return static_cast<std::int64_t>(call.summary->version);
  }

  Client client;

 private:
  std::mutex mutex_;
  KeyTable keys_{/*has_rounds=*/false};
};

std::unique_ptr<Reader> StoreAccess::Connect(Config config, const Registry& registry, Host& host) {
  ThrowIfError(CheckMayBlock());
  auto impl = std::make_unique<Reader::Impl>(std::move(config), registry, host);
  return std::unique_ptr<Reader>(new Reader(std::move(impl)));
}

std::unique_ptr<Reader> Connect(const std::string& job_file, const Registry& registry,
                                const Options& config) {
  return StoreAccess::Connect(ValueOrThrow(ReadJobFile(job_file, config)), registry, ThisMachine());
}

Reader::Reader(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Reader::~Reader() {
  // A completion callback held the last reference, and its thread cannot wait for itself.
  if (!MayBlock()) std::thread([impl = std::move(impl_)] {}).detach();
}

std::vector<KeyInfo> Reader::Keys() {
  std::vector<KeyInfo> keys;
  for (const auto& [name, key] : impl_->FetchKeys()) {
    keys.push_back({name, key->dtype(), key->shape(),
                    key->num_blocks() == 1 && key->table() == nullptr, key->table() != nullptr});
  }
  return keys;
}

Future Reader::Pull(const Key& key, const NDArray& out) {
  Call call = impl_->MakePull(key.name(), out);
  return Future(ValueOrThrow(impl_->client.engine->Start({&call, 1})));
}

Future Reader::PullRows(const Key& key, const NDArray& ids, const NDArray& out) {
  Call call = impl_->MakePull(key.name(), out, One(ids));
  CheckRowIds(call);
  return Future(ValueOrThrow(impl_->client.engine->Start({&call, 1})));
}

std::int64_t Reader::PullWhole(const Key& key, const NDArray& out) {
  return impl_->VersionAfter(impl_->MakeWholePull(key.name(), out));
}

std::optional<std::int64_t> Reader::PullNewer(const Key& key, const NDArray& out,
                                              std::int64_t version,
                                              std::chrono::duration<double> timeout) {
  const Call pull = impl_->MakeWholePull(key.name(), out);
  const Call probe{
      .key = pull.key,
      .op = Op::kProbe,
      .min_version = static_cast<std::uint64_t>(std::max<std::int64_t>(version, -1)) + 1};
  Host& host = impl_->client.host;
  // A server holds a probe until the version comes, but no longer than a tick.
  for (const Instant start = host.Now(); impl_->VersionAfter(probe) <= version;) {
    const bool has_time = host.Now() - start < timeout;
    if (!has_time) return std::nullopt;
  }
  return impl_->VersionAfter(pull);
}

}  // namespace kvstore
