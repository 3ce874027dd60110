#include <algorithm>

#include "absl/strings/str_format.h"
#include "sim/programs.h"
#include "worker/backend.h"

namespace kvstore::sim {
namespace {

void ReadOnce(Reader& reader, const KeyInfo& info, Model& model) {
  const std::vector<KeyPlan>& keys = model.plan.keys;
  const auto key =
      static_cast<int>(std::ranges::find(keys, info.name, &KeyPlan::name) - keys.begin());
  const NDArray out = NDArray::Zeros(info.shape, info.dtype);
  const KeyModel::Read read = model.keys[key]->BeginRead();
  Dice& dice = model.world.dice();
  if (!info.whole || dice.OneIn(3)) {
    reader.Pull(info.name, out).Wait();
  } else {
    const std::int64_t known = model.versions[key];
    const bool newer = dice.OneIn(3);
    const std::optional<std::int64_t> version =
        newer ? reader.PullNewer(info.name, out, known, 50ms) : reader.PullWhole(info.name, out);
    if (!version) return;
    if (*version < known + (newer ? 1 : 0)) {
      model.world.Violate(
          absl::StrFormat("%s was read at version %d, after %d", info.name, *version, known));
    }
    model.versions[key] = std::max(model.versions[key], *version);
  }
  model.EndRead(key, read, out);
  model.TakeBack(out);
}

}  // namespace

void RunReader(Process& process, const Config& config, const Registry& registry, Model& model) {
  const std::unique_ptr<Reader> reader = StoreAccess::Connect(config, registry, process);
  Dice& dice = model.world.dice();
  std::vector<KeyInfo> keys;
  while (true) {
    // Listing waits for every server, which would keep a reader from a deposed primary.
    if (keys.empty() || (keys.size() < model.plan.keys.size() && dice.OneIn(4)))
      keys = reader->Keys();
    if (!keys.empty()) ReadOnce(*reader, dice.Pick(keys), model);
    process.Sleep(dice.OneIn(2) ? dice.UpTo(10ms) : dice.Between(Duration(), 300ms));
  }
}

}  // namespace kvstore::sim
