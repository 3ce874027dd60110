#include "worker/key_table.h"

#include <limits>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "ndarray/access.h"
#include "ndarray/checks.h"
#include "ndarray/element.h"
#include "ndarray/transfer_index.h"
#include "updater/fused.h"

namespace kvstore {
namespace {

void CheckList(const KeySpec& key, std::span<const NDArray> list, const char* what) {
  if (list.empty() || std::ssize(list) > Terms<float>::kMost) {
    Refuse(
        absl::StrFormat("%s: the list of %ss has %d arrays. Pass from 1 to %d, one for each GPU.",
                        key.Label(), what, list.size(), Terms<float>::kMost));
  }
  for (const NDArray& array : list) {
    if (array.dtype() != key.dtype() || array.shape() != key.shape()) {
      Refuse(absl::StrFormat(
          "%s is %s, but the %s is %s. Pass an array of the key's shape and type (see Reshape and "
          "AsType).",
          key.Label(), Describe(key.dtype(), key.shape()), what,
          Describe(array.dtype(), array.shape())));
    }
    if (array.device().is_gpu() != OnGpus(list)) {
      Refuse(absl::StrFormat(
          "%s: the list of %ss has arrays on the CPU and on GPUs. Move them to one kind with To.",
          key.Label(), what));
    }
  }
}

// Arrays that overlap in part are refused, because one block's reply would overwrite part of
// another block, perhaps of a gradient that has not been sent yet.
bool Overlap(std::span<const NDArray> some, std::span<const NDArray> targets, bool may_coincide) {
  const auto range_of = [](const NDArray& array) {
    return ByteRange::Of(ArrayAccess::AddressOf(array).data, array.nbytes());
  };
  for (const NDArray& one : some) {
    for (const NDArray& target : targets) {
      if (range_of(one).Overlaps(range_of(target)) &&
          !(may_coincide && range_of(one) == range_of(target)))
        return true;
    }
  }
  return false;
}

void CheckWholeCall(const Call& call) {
  const KeySpec& key = *call.key;
  if (key.table() != nullptr && (Pushes(call.op) || Pulls(call.op))) {
    Refuse(key.Label(), " has no whole value. Use PushRows and PullRows.");
  }
  if (key.table() == nullptr && call.op == Op::kCountRows) {
    Refuse(key.Label(), " is no table, and has the rows of its shape. Give CountRows a table.");
  }
  if (Pushes(call.op)) CheckList(key, call.sources, "gradient");
  if (Pulls(call.op)) CheckList(key, call.targets, "output");
  if (Overlap(call.targets, call.targets, /*may_coincide=*/true)) {
    Refuse(key.Label(), ": two outputs overlap in part. Pass separate arrays.");
  }
  if (Overlap(call.sources, call.targets, /*may_coincide=*/true)) {
    Refuse(key.Label(),
           ": the gradient and the output overlap in part. Pass one array, or two separate ones.");
  }
}

void CheckRowCall(const Call& call) {
  const KeySpec& key = *call.key;
  if (!key.has_rows()) {
    const bool too_wide = key.shape().size() == 2 && key.row_width() > 0;
    Refuse(absl::StrFormat(
        "%s is %s, %s.", key.Label(), key.DescribeType(),
        too_wide ? "and its rows are split into blocks. Pass {.unsplit = true} to its Init"
                 : "and has no rows. Use a table, or a key with two axes"));
  }
  const NDArray& ids = call.ids.front();
  if (!IsInteger(ids.dtype()) || ids.size() > std::numeric_limits<std::int32_t>::max()) {
    Refuse(absl::StrFormat("%s: the ids are %s. Pass int32 or int64, fewer than 2^31 at a time.",
                           key.Label(), Describe(ids.dtype(), ids.shape())));
  }
  Shape shape = ids.shape();
  shape.push_back(key.row_width());
  const NDArray& rows = Pushes(call.op) ? call.sources.front() : call.targets.front();
  if (rows.dtype() != key.dtype() || rows.shape() != shape) {
    Refuse(absl::StrFormat(
        "%s: the %s is %s. Pass %s, with a row for each id (see Reshape and AsType).", key.Label(),
        Pushes(call.op) ? "gradient" : "output", Describe(rows.dtype(), rows.shape()),
        Describe(key.dtype(), shape)));
  }
  if (Overlap(call.ids, call.targets, /*may_coincide=*/false)) {
    Refuse(key.Label(), ": the ids and the output overlap. Pass separate arrays.");
  }
}

void CheckTakes(const KeySpec& key, Codec codec) {
  if (codec != Codec::kNone && key.dtype() != DType::kFloat32) {
    Refuse(
        absl::StrFormat("%s is %s, and only float32 can be compressed. Give it the codec \"none\".",
                        key.Label(), key.DescribeType()));
  }
  if (codec == Codec::kTwoBit && key.table() != nullptr) {
    Refuse(key.Label(),
           " cannot take 2bit, since each worker would keep a residual "
           "for every row. Use float16 or bfloat16.");
  }
}

int CountStates(const Optimizer* optimizer, const KeySpec& key) {
  if (optimizer == nullptr) return 0;
  const bool has_master = ComputeDType(key.dtype()) != key.dtype() && optimizer->name != "assign";
  return optimizer->traits.num_states + (has_master ? 1 : 0);
}

}  // namespace

KeyTable::KeyTable(bool has_rounds) {
  if (!has_rounds) return;
  fallback_ =
      std::make_shared<Optimizer>("assign", Options{}, RuleTraits{.accepts_integers = true}, 0);
}

RuleTraits KeyTable::TraitsFor(const std::string& key) const {
  const std::shared_ptr<const Optimizer>& optimizer = optimizers_.For(key);
  return optimizer ? optimizer->traits : RuleTraits{};
}

KeySpec KeyTable::WithPlannedStates(const KeySpec& key) const {
  return key.WithPlannedStates(CountStates(optimizers_.For(key.name()).get(), key));
}

std::vector<KeyId> KeyTable::KeysThatGrowUnder(const std::optional<std::string>& key,
                                               const Optimizer& next) const {
  std::vector<KeyId> growing;
  const auto consider = [&](const KeySpec& spec) {
    const Optimizer* present = optimizers_.For(spec.name()).get();
    // Another optimizer rewrites a table's rows, even if it needs no more state.
    if (CountStates(&next, spec) > CountStates(present, spec) ||
        (spec.table() != nullptr && (present == nullptr || present->name != next.name))) {
      growing.push_back(spec.id());
    }
  };
  if (!key) {
    for (const Entry& entry : entries_)
      if (!optimizers_.HasOwn(entry.spec->name())) consider(*entry.spec);
  } else if (const std::shared_ptr<const KeySpec> known = Find(*key)) {
    consider(*known);
  }
  return growing;
}

std::shared_ptr<const KeySpec> KeyTable::Find(const std::string& key) const {
  const auto found = keys_.find(key);
  return found != keys_.end() ? found->second->spec : nullptr;
}

void KeyTable::Add(const std::shared_ptr<const KeySpec>& key) {
  if (!keys_.contains(key->name())) keys_.emplace(key->name(), &entries_.emplace_back(key));
}

std::vector<std::string> KeyTable::Names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const Entry& entry : entries_) names.push_back(entry.spec->name());
  return names;
}

// Every step uses the keys in the same order, so the next ones can be fetched ahead.
KeyTable::Entry* KeyTable::Use(const std::string& key) {
  Entry* entry = last_used_ != nullptr ? last_used_->next : nullptr;
  if (entry == nullptr || entry->spec->name() != key) {
    const auto found = keys_.find(key);
    if (found == keys_.end()) return nullptr;
    entry = found->second;
    if (last_used_ != nullptr) last_used_->next = entry;
  }
  const KeySpec& next = *entry->next->spec;
  __builtin_prefetch(next.name().data());
  __builtin_prefetch(next.shape().data());
  entry->next->next->spec->Prefetch();
  return last_used_ = entry;
}

void KeyTable::SetCompression(const std::optional<std::string>& key, Compression compression) {
  if (const std::shared_ptr<const KeySpec> known = key ? Find(*key) : nullptr) {
    CheckTakes(*known, compression.codec);
  }
  (key ? compression_by_key_[*key] : compression_) = compression;
}

void KeyTable::CheckCompression(const KeySpec& key) const {
  const auto own = compression_by_key_.find(key.name());
  if (own != compression_by_key_.end()) CheckTakes(key, own->second.codec);
}

Compression KeyTable::CompressionFor(const KeySpec& key, Op op) const {
  const auto own = compression_by_key_.empty() ? compression_by_key_.end()
                                               : compression_by_key_.find(key.name());
  const Compression chosen = own != compression_by_key_.end() ? own->second : compression_;
  const bool applies =
      key.dtype() == DType::kFloat32 && (!NamesRows(op) || chosen.codec != Codec::kTwoBit);
  return applies ? chosen : Compression{};
}

void KeyTable::Complete(const std::string& key, Call& call) {
  const Entry* entry = Use(key);
  if (entry == nullptr) {
    throw ToError(absl::NotFoundError(absl::StrFormat(
        "key '%s' is unknown. Call %s for it first, on every worker.", key,
        NamesRows(call.op) || call.op == Op::kCountRows ? "InitTable or Init" : "Init")));
  }
  call.key = entry->spec;
  NamesRows(call.op) ? CheckRowCall(call) : CheckWholeCall(call);
  if (loaded_.must_compare(call.op)) loaded_.Compare(call.op, Names());
  if (!Pushes(call.op)) return;
  const std::shared_ptr<const Optimizer>& chosen = optimizers_.For(key);
  if (!chosen) loaded_.CheckUntrained(*call.key);
  const std::shared_ptr<const Optimizer>& optimizer = chosen ? chosen : fallback_;
  call.settings = optimizer;
  call.compression = CompressionFor(*call.key, call.op);
  CheckOptimizer(optimizer.get(), *call.key, call.op);
}

void KeyTable::CheckOptimizer(const Optimizer* optimizer, const KeySpec& key, Op op) const {
  if (optimizer == nullptr) {
    throw ToError(absl::FailedPreconditionError(absl::StrFormat(
        "%s has no optimizer, and this store has no rounds whose sum could replace its value. Call "
        "SetOptimizer first; \"add\" and \"assign\" are the simplest.",
        key.Label())));
  }
  if (IsInteger(key.dtype()) && !optimizer->traits.accepts_integers) {
    Refuse(absl::StrFormat(
        "%s is %s, which optimizer '%s' cannot update with its options. Give this key \"add\" or "
        "\"assign\", without \"mean\".",
        key.Label(), std::string(NameOf(key.dtype())), optimizer->name));
  }
  if (optimizer->traits.row_wise && key.table() == nullptr) {
    Refuse(absl::StrFormat(
        "%s is no table, but optimizer '%s' is only for tables. Give this key another.",
        key.Label(), optimizer->name));
  }
  if (optimizer->traits.whole_tensor && NamesRows(op)) {
    Refuse(absl::StrFormat(
        "%s: optimizer '%s' needs the whole tensor, and cannot update rows. Give this key another.",
        key.Label(), optimizer->name));
  }
  if (optimizer->traits.whole_tensor && key.num_blocks() > 1) {
    throw ToError(absl::FailedPreconditionError(absl::StrFormat(
        "%s is split into blocks, but optimizer '%s' needs it whole. On worker 0, call "
        "SetOptimizer before Init, or pass {.unsplit = true} to Init.",
        key.Label(), optimizer->name)));
  }
}

}  // namespace kvstore
