#include "kvstore/kvstore.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <filesystem>
#include <iterator>
#include <mutex>
#include <optional>
#include <span>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "base/interruption.h"
#include "base/resources.h"
#include "base/status.h"
#include "checkpoint/path.h"
#include "checkpoint/writer.h"
#include "glog/logging.h"
#include "ndarray/access.h"
#include "ndarray/checks.h"
#include "protocol/control.h"
#include "protocol/job_map.h"
#include "worker/backend.h"
#include "worker/key_table.h"
#include "worker/refusals.h"

namespace kvstore {
namespace {

// Far more than hyperparameters need; they travel with every push.
constexpr std::size_t kMaxSettingsBytes = std::size_t{64} << 10;

void CheckOnePerKey(std::span<const Key> keys, std::span<const NDArray> arrays) {
  if (arrays.size() == keys.size()) return;
  Refuse("got ", keys.size(), " keys and ", arrays.size(), " arrays. Pass one array for each key.");
}

// Servers have working directories of their own, so a relative path is resolved on the worker.
std::string AbsolutePath(const std::string& path) {
  std::error_code error;
  const std::filesystem::path absolute =
      std::filesystem::absolute(ValueOrThrow(checkpoint::ExpandPath(path)), error);
  if (!error && path.find('\0') == std::string::npos) return absolute;
  Refuse("'", path, "' is not a path. Give a checkpoint a directory that every server sees.");
}

// A load reports only the keys' ids, since their names might not fit in a message. This finds the
// names among the `known` ones, and asks the backend only if some are left.
std::vector<std::string> NamesOf(const std::vector<KeyHistory>& keys,
                                 const std::vector<std::string>& known, Backend& backend) {
  absl::flat_hash_set<KeyId> unnamed;
  for (const KeyHistory& key : keys) unnamed.insert(key.id);
  std::vector<std::string> names;
  const auto take_from = [&](const std::vector<std::string>& candidates) {
    std::ranges::copy_if(candidates, std::back_inserter(names),
                         [&](const std::string& name) { return unnamed.erase(KeyIdOf(name)) > 0; });
  };
  take_from(known);
  if (!unnamed.empty()) take_from(backend.ListNames());
  return names;
}

}  // namespace

void CheckInStep(const KeySpecs& keys, const std::vector<std::uint64_t>& steps) {
  const auto [least, most] = std::ranges::minmax_element(steps);
  if (steps.empty() || *least == *most) return;
  throw ToError(absl::FailedPreconditionError(absl::StrFormat(
      "%s has had %d steps, but %s %d. Give Resume only keys that every step since the first has "
      "pushed or skipped.",
      keys[most - steps.begin()]->Label(), *most, keys[least - steps.begin()]->Label(), *least)));
}

// What all store types share: it checks each call against the KeyTable, hands it to the Backend,
// and turns statuses into exceptions. It runs on the user's threads.
class KVStore::Impl {
 public:
  Impl(std::string type, std::unique_ptr<Backend> backend)
      : type_(std::move(type)), backend_(std::move(backend)), keys_(HasRounds(type_)) {}

  const std::string& type() const { return type_; }
  const Backend& backend() const { return *backend_; }

  // Returns the backend, or throws if the store has failed or is closed.
  Backend& Open() {
    ThrowIfError(backend_->health());
    if (closed_) {
      if (!MayBlock()) callback_came_late_ = true;
      ThrowIfError(StoreIsClosed());
    }
    return *backend_;
  }
  Backend& OpenToBlock() {
    ThrowIfError(CheckMayBlock());
    return Open();
  }

  void SetOptimizer(const std::optional<std::string>& key, const std::string& name,
                    const Options& options) {
    const proto::Settings settings = ToProto(name, options);
    if (settings.ByteSizeLong() > kMaxSettingsBytes) {
      Refuse("the options of '", name, "' take ", settings.ByteSizeLong(),
             " bytes. Keep them under ", kMaxSettingsBytes, ".");
    }
    const RuleTraits traits = OpenToBlock().CheckSettings(settings);
    std::unique_lock lock(mutex_);
    const std::vector<KeyId> growing =
        keys_.KeysThatGrowUnder(key, Optimizer(name, options, traits, 0));
    lock.unlock();
    if (!growing.empty()) backend_->PlanState(settings, growing);
    lock.lock();
    keys_.optimizers().Set(key, name, options, traits, backend_->newest_stamp());
  }

  void SetLearningRate(const std::optional<std::string>& key, double lr) {
    const std::uint64_t stamp = Open().newest_stamp();
    const std::lock_guard lock(mutex_);
    keys_.optimizers().SetLearningRate(key, lr, stamp);
  }

  void SetCompression(const std::optional<std::string>& key, const std::string& codec,
                      const Options& options) {
    Open();
    const Compression compression = ValueOrThrow(Compression::Parse(codec, options));
    if (type_ == "device" && compression.codec != Codec::kNone) {
      Refuse(
          "a device store sends nothing that could be compressed. To try a codec in one "
          "process, use a local store.");
    }
    const std::lock_guard lock(mutex_);
    keys_.SetCompression(key, compression);
  }

  void Init(std::span<const Key> keys, std::span<const NDArray> values, const KeyOptions& options) {
    Backend& backend = OpenToBlock();
    CheckOnePerKey(keys, values);
    std::vector<NewKey> all;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const RuleTraits traits = TraitsFor(keys[i]);
      const bool unsplit = options.unsplit || traits.whole_tensor;
      all.push_back(
          {ValueOrThrow(KeySpec::For(keys[i].name(), values[i], unsplit, backend.block_bytes())),
           values[i]});
      CheckCanMake(all.back().spec);
    }
    Make(all, options);
  }

  void InitTable(const Key& key, const TableOptions& options) {
    const NewKey table = {
        ValueOrThrow(KeySpec::ForTable(key.name(), options, OpenToBlock().num_servers())), {}};
    CheckCanMake(table.spec);
    Make(One(table), {});
  }

  // Of `sources`, `targets` and `ids`, those that the op uses must have one array for each key.
  Future Transfer(Op op, std::span<const Key> keys, std::span<const NDArray> sources,
                  std::span<const NDArray> targets, int priority,
                  std::span<const NDArray> ids = {}) {
    Backend& backend = Open();
    if (NamesRows(op)) CheckOnePerKey(keys, ids);
    if (Pushes(op)) CheckOnePerKey(keys, sources);
    if (Pulls(op)) CheckOnePerKey(keys, targets);
    absl::InlinedVector<Call, 1> calls;
    calls.reserve(keys.size());
    {
      const std::lock_guard lock(mutex_);
      for (std::size_t i = 0; i < keys.size(); ++i) {
        const auto own = [i](std::span<const NDArray> list) {
          return list.empty() ? list : list.subspan(i, 1);
        };
        if (constexpr std::size_t kAhead = 8; i + kAhead < keys.size()) {
          __builtin_prefetch(keys[i + kAhead].name().data());
          if (Pushes(op)) ArrayAccess::Prefetch(sources[i + kAhead]);
          if (Pulls(op)) ArrayAccess::Prefetch(targets[i + kAhead]);
        }
        Call& call = calls.emplace_back(Call{.op = op,
                                             .sources = own(sources),
                                             .targets = own(targets),
                                             .priority = priority,
                                             .ids = own(ids)});
        keys_.Complete(keys[i].name(), call);
      }
    }
    if (NamesRows(op)) return Future(StartRows(backend, calls));
    return Future(ValueOrThrow(backend.Start(calls)));
  }

  Future TransferLists(Op op, const Key& key, std::span<const NDArray> sources,
                       std::span<const NDArray> targets, int priority) {
    Backend& backend = Open();
    Call call =
        MakeCall(key, {.op = op, .sources = sources, .targets = targets, .priority = priority});
    return Future(ValueOrThrow(backend.Start({&call, 1})));
  }

  std::int64_t CountRows(const Key& table) {
    Backend& backend = OpenToBlock();
    Call call =
        MakeCall(table, {.op = Op::kCountRows, .summary = std::make_shared<ReplySummary>()});
    ThrowIfError(ValueOrThrow(backend.Start({&call, 1}))->Wait());
    return call.summary->rows;
  }

  void WaitAll() {
    ThrowIfError(OpenToBlock().WaitAll());
    ThrowIfError(refusals_->TakeUnheard());
  }

  void Exchange(const ArrayCall& call) { OpenToBlock().Exchange(call); }

  ResumePoint Resume(const std::vector<Key>& keys) {
    Backend& backend = OpenToBlock();
    KeySpecs specs;
    specs.reserve(keys.size());
    for (const Key& key : keys) specs.push_back(MakeCall(key, {.op = Op::kProbe}).key);
    return backend.Resume(specs);
  }

  // A period of 0 stands for Save. The arguments are checked also at steps that do not save, so
  // that a mistake shows before hours of training.
  bool Save(const std::string& path, const std::string& blob, const SaveOptions& options,
            std::int64_t period = 0, std::int64_t step = 0) {
    ThrowIfError(checkpoint::ExpandPath(path).status());
    if (options.keep < 1) {
      Refuse("a save is to keep ", options.keep,
             " generations. Give 1 or more, since the new one counts.");
    }
    if (period > 0 && (step == 0 || step % period != 0)) return false;
    if (blob.size() > kMaxBlobBytes) {
      Refuse("a checkpoint's blob has ", blob.size(), " bytes. Keep it under ", kMaxBlobBytes >> 20,
             " MiB, and put tensors in keys.");
    }
    return OpenToBlock().Save(AbsolutePath(path), blob, step, options);
  }

  LoadResult Load(const std::string& path, const LoadOptions& options) {
    Backend& backend = OpenToBlock();
    Loaded loaded = backend.Load(AbsolutePath(path), options);
    std::unique_lock lock(mutex_);
    keys_.loaded().NoteOptimizers(loaded.keys);
    const std::vector<std::string> made = keys_.Names();
    lock.unlock();
    KeyMatch match = KeyMatch::Of(made, NamesOf(loaded.keys, made, backend));
    lock.lock();
    keys_.loaded().NoteLoad(path, options, match);
    return {std::move(loaded.blob), std::move(match.missing), std::move(match.unexpected)};
  }

  bool ExceptionIsUnwinding() const { return std::uncaught_exceptions() > exceptions_at_start_; }

  void Abort(const std::string& why) {
    const Interruption::Guard to_the_end;
    const std::lock_guard lock(close_mutex_);
    if (!closed_.exchange(true)) backend_->Abandon(why);
  }

  absl::Status Close(bool unwinding) {
    if (unwinding) {
      Abort("dropped its store because of an exception. Its own log should show it.");
      return absl::OkStatus();
    }
    const Interruption::Guard to_the_end;
    const std::lock_guard lock(close_mutex_);
    if (closed_.exchange(true)) return absl::OkStatus();
    KV_RETURN_IF_ERROR(backend_->Close());
    if (!callback_came_late_) return refusals_->TakeUnheard();
    return absl::FailedPreconditionError(
        "a completion callback's call was refused, because Close had begun. Call WaitAll first.");
  }

  void CloseAndLog(bool unwinding) {
    const absl::Status status = Close(unwinding);
    LOG_IF(ERROR, !status.ok()) << "the store was not closed cleanly: " << status.message();
  }

 private:
  RuleTraits TraitsFor(const Key& key) {
    const std::lock_guard lock(mutex_);
    return keys_.TraitsFor(key.name());
  }

  void CheckCanMake(const KeySpec& key) {
    const std::lock_guard lock(mutex_);
    if (const auto known = keys_.Find(key.name())) ThrowIfError(known->CheckSameKey(key));
    keys_.CheckCompression(key);
  }

  void Make(std::span<const NewKey> keys, const KeyOptions& options) {
    std::unique_lock lock(mutex_);
    std::vector<NewKey> unknown;
    absl::flat_hash_set<std::string> seen;
    std::ranges::copy_if(keys, std::back_inserter(unknown), [&](const NewKey& key) {
      return !keys_.Find(key.spec.name()) && seen.insert(key.spec.name()).second;
    });
    for (NewKey& key : unknown) key.spec = keys_.WithPlannedStates(key.spec);
    // A restarted worker has missed the job's Load, and with it the keys' optimizers.
    const bool must_ask = backend_->restarted() && !knows_trained_ &&
                          std::ranges::any_of(unknown, [&](const NewKey& key) {
                            return !keys_.optimizers().For(key.spec.name());
                          });
    lock.unlock();
    const std::vector<KeyHistory> trained =
        must_ask ? backend_->ListTrained() : std::vector<KeyHistory>();
    const KeySpecs made = backend_->Init(unknown);
    lock.lock();
    keys_.loaded().NoteOptimizers(trained);
    knows_trained_ |= must_ask;
    for (const auto& key : made) keys_.Add(key);
    for (const NewKey& key : keys) {
      const std::shared_ptr<const KeySpec> stored = keys_.Find(key.spec.name());
      ThrowIfError(stored->CheckSameKey(key.spec));
      if (!options.unsplit || stored->num_blocks() <= 1) continue;
      throw Error(
          ErrorCode::kFailedPrecondition,
          stored->Label() +
              " exists split into blocks. Pass {.unsplit = true} to its first Init on worker 0.");
    }
  }

  Call MakeCall(const Key& key, Call call) {
    const std::lock_guard lock(mutex_);
    keys_.Complete(key.name(), call);
    return call;
  }

  std::shared_ptr<Completion> StartRows(Backend& backend, std::span<Call> calls) {
    for (Call& call : calls) {
      CheckRowIds(call);
      if (!Refusals::CanHappenTo(call)) continue;
      // A loop that never looks at its futures must not lose rows for hours in silence.
      ThrowIfError(WithContext(refusals_->TakeDropped(), "this push was not made"));
      call.summary = std::make_shared<ReplySummary>();
    }
    const std::vector<Call> watched(calls.begin(), calls.end());
    return refusals_->Watch(ValueOrThrow(backend.Start(calls)), watched);
  }

  const std::string type_;
  const std::unique_ptr<Backend> backend_;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::mutex close_mutex_;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> callback_came_late_ = false;
  std::mutex mutex_;
  KeyTable keys_;
  bool knows_trained_ = false;
  const std::shared_ptr<Refusals> refusals_ = std::make_shared<Refusals>();
};

std::unique_ptr<KVStore> KVStore::Create(std::string_view type, const Registry& registry,
                                         const Options& config) {
  std::string name(type);
  std::unique_ptr<Backend> backend;
  if (name == "local" || name == "device") {
    const int threads = ValueOrThrow(ReadWorkerThreads(config))
                            .value_or(std::min(UsableCores(), kMostDefaultThreads));
    backend =
        MakeLocalBackend(registry, name == "device", ValueOrThrow(ReadTimeout(config)), threads);
  } else if (name == "dist_sync" || name == "dist_device_sync" || name == "dist_async" ||
             name == "dist_ssp") {
    ThrowIfError(CheckMayBlock());
    backend = MakeDistBackend(name, registry, ValueOrThrow(ReadConfig(config)), ThisMachine());
  } else {
    Refuse("'", name,
           "' is not a store type. Use local, device, dist_sync, dist_device_sync, "
           "dist_async or dist_ssp.");
  }
  return StoreAccess::Wrap(std::move(name), std::move(backend));
}

std::unique_ptr<KVStore> StoreAccess::Wrap(std::string type, std::unique_ptr<Backend> backend) {
  return std::unique_ptr<KVStore>(
      new KVStore(std::make_unique<KVStore::Impl>(std::move(type), std::move(backend))));
}

KVStore::KVStore(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

KVStore::~KVStore() {
  const bool unwinding = impl_->ExceptionIsUnwinding();
  if (MayBlock()) {
    impl_->CloseAndLog(unwinding);
  } else {
    // A completion callback held the last reference, and its thread cannot wait for itself.
    std::thread([impl = std::move(impl_), unwinding] { impl->CloseAndLog(unwinding); }).detach();
  }
}

const std::string& KVStore::type() const { return impl_->type(); }
int KVStore::rank() const { return impl_->backend().rank(); }
int KVStore::num_workers() const { return impl_->backend().num_workers(); }
int KVStore::num_servers() const { return impl_->backend().num_servers(); }
bool KVStore::restarted() const { return impl_->backend().restarted(); }

void KVStore::SetOptimizer(const std::string& name, const Options& options) {
  impl_->SetOptimizer(std::nullopt, name, options);
}

void KVStore::SetOptimizer(const Key& key, const std::string& name, const Options& options) {
  impl_->SetOptimizer(key.name(), name, options);
}

void KVStore::SetLearningRate(double lr) { impl_->SetLearningRate(std::nullopt, lr); }

void KVStore::SetLearningRate(const Key& key, double lr) { impl_->SetLearningRate(key.name(), lr); }

void KVStore::SetCompression(const std::string& codec, const Options& options) {
  impl_->SetCompression(std::nullopt, codec, options);
}

void KVStore::SetCompression(const Key& key, const std::string& codec, const Options& options) {
  impl_->SetCompression(key.name(), codec, options);
}

void KVStore::InitTable(const Key& key, const TableOptions& options) {
  impl_->InitTable(key, options);
}

void KVStore::Init(const Key& key, const NDArray& value, const KeyOptions& options) {
  impl_->Init(One(key), One(value), options);
}

void KVStore::Init(const std::vector<Key>& keys, const std::vector<NDArray>& values,
                   const KeyOptions& options) {
  impl_->Init(keys, values, options);
}

NDArray KVStore::Allocate(Shape shape, DType dtype) {
  Buffer memory = impl_->Open().Allocate(ArrayAccess::BytesFor(shape, dtype));
  return ArrayAccess::Adopt(memory.data, std::move(shape), dtype, {}, std::move(memory.owner));
}

Future KVStore::Push(const Key& key, const NDArray& gradient, int priority) {
  return impl_->Transfer(Op::kPush, One(key), One(gradient), {}, priority);
}

Future KVStore::Push(const std::vector<Key>& keys, const std::vector<NDArray>& gradients,
                     int priority) {
  return impl_->Transfer(Op::kPush, keys, gradients, {}, priority);
}

Future KVStore::Pull(const Key& key, const NDArray& out, int priority) {
  return impl_->Transfer(Op::kPull, One(key), {}, One(out), priority);
}

Future KVStore::Pull(const std::vector<Key>& keys, const std::vector<NDArray>& outs, int priority) {
  return impl_->Transfer(Op::kPull, keys, {}, outs, priority);
}

Future KVStore::PushPull(const Key& key, const NDArray& gradient, const NDArray& out,
                         int priority) {
  return impl_->Transfer(Op::kPushPull, One(key), One(gradient), One(out), priority);
}

Future KVStore::PushPull(const std::vector<Key>& keys, const std::vector<NDArray>& gradients,
                         const std::vector<NDArray>& outs, int priority) {
  return impl_->Transfer(Op::kPushPull, keys, gradients, outs, priority);
}

Future KVStore::Push(const Key& key, const std::vector<NDArray>& gradients, int priority) {
  return impl_->TransferLists(Op::kPush, key, gradients, {}, priority);
}

Future KVStore::Pull(const Key& key, const std::vector<NDArray>& outs, int priority) {
  return impl_->TransferLists(Op::kPull, key, {}, outs, priority);
}

Future KVStore::PushPull(const Key& key, const std::vector<NDArray>& gradients,
                         const std::vector<NDArray>& outs, int priority) {
  return impl_->TransferLists(Op::kPushPull, key, gradients, outs, priority);
}

Future KVStore::PushRows(const Key& key, const NDArray& ids, const NDArray& gradients,
                         int priority) {
  return impl_->Transfer(Op::kPushRows, One(key), One(gradients), {}, priority, One(ids));
}

Future KVStore::PushRows(const std::vector<Key>& keys, const std::vector<NDArray>& ids,
                         const std::vector<NDArray>& gradients, int priority) {
  return impl_->Transfer(Op::kPushRows, keys, gradients, {}, priority, ids);
}

Future KVStore::PullRows(const Key& key, const NDArray& ids, const NDArray& out, int priority) {
  return impl_->Transfer(Op::kPullRows, One(key), {}, One(out), priority, One(ids));
}

Future KVStore::PullRows(const std::vector<Key>& keys, const std::vector<NDArray>& ids,
                         const std::vector<NDArray>& outs, int priority) {
  return impl_->Transfer(Op::kPullRows, keys, {}, outs, priority, ids);
}

std::int64_t KVStore::CountRows(const Key& table) { return impl_->CountRows(table); }

Future KVStore::Skip(const Key& key) { return impl_->Transfer(Op::kSkip, One(key), {}, {}, 0); }

Future KVStore::Skip(const std::vector<Key>& keys) {
  return impl_->Transfer(Op::kSkip, keys, {}, {}, 0);
}

void KVStore::WaitAll() { impl_->WaitAll(); }

void KVStore::Join() { impl_->OpenToBlock().Join(); }

void KVStore::Barrier() { impl_->OpenToBlock().Barrier(); }

void KVStore::Broadcast(const NDArray& array, int root) {
  impl_->Exchange(ArrayCall::Broadcast(*this, array, root));
}

void KVStore::Allreduce(const NDArray& array, ReduceOp op) {
  impl_->Exchange(ArrayCall::Allreduce(array, op));
}

void KVStore::Allgather(const NDArray& part, const NDArray& out,
                        const std::vector<std::int64_t>& lengths) {
  impl_->Exchange(ArrayCall::Allgather(*this, part, out, lengths));
}

void KVStore::ReduceScatter(const NDArray& whole, const NDArray& out, ReduceOp op,
                            const std::vector<std::int64_t>& lengths) {
  impl_->Exchange(ArrayCall::ReduceScatter(*this, whole, out, op, lengths));
}

void KVStore::Save(const std::string& path, const std::string& blob, const SaveOptions& options) {
  impl_->Save(path, blob, options);
}

bool KVStore::SaveEvery(std::int64_t period, std::int64_t step, const std::string& path,
                        const std::string& blob, const SaveOptions& options) {
  if (period < 1 || step < 0) {
    Refuse("SaveEvery got period ", period, " and step ", step,
           ". Give a period of 1 or more, and count steps from 0.");
  }
  return impl_->Save(path, blob, options, period, step);
}

std::string KVStore::Load(const std::string& path) { return impl_->Load(path, {}).blob; }

LoadResult KVStore::Load(const std::string& path, const LoadOptions& options) {
  return impl_->Load(path, options);
}

ResumePoint KVStore::Resume(const std::vector<Key>& keys) { return impl_->Resume(keys); }

void KVStore::Close() {
  ThrowIfError(CheckMayBlock());
  ThrowIfError(impl_->Close(impl_->ExceptionIsUnwinding()));
}

void KVStore::Abort(const std::string& reason) {
  ThrowIfError(CheckMayBlock());
  impl_->Abort("gave up: " + reason);
}

}  // namespace kvstore
