#include "base/host_region.h"

#include <iterator>
#include <map>
#include <utility>

namespace kvstore {
namespace {

struct RegionIndex {
  struct Entry {
    const std::byte* end;
    std::weak_ptr<HostRegion> region;
  };

  // Never destroyed: a store may be closed while the process exits.
  static RegionIndex& Get() {
    static auto* index = new RegionIndex;
    return *index;
  }

  std::mutex mutex;
  std::map<const std::byte*, Entry> by_begin;
};

}  // namespace

std::shared_ptr<HostRegion> HostRegion::Declare(Layout layout, std::shared_ptr<void> mapping) {
  auto region = std::make_shared<HostRegion>(layout, std::move(mapping));
  RegionIndex& index = RegionIndex::Get();
  const std::lock_guard lock(index.mutex);
  index.by_begin[layout.begin] = {layout.begin + (layout.mirrored ? 2 : 1) * layout.size, region};
  return region;
}

std::shared_ptr<HostRegion> HostRegion::Find(const std::byte* address) {
  RegionIndex& index = RegionIndex::Get();
  const std::lock_guard lock(index.mutex);
  const auto after = index.by_begin.upper_bound(address);
  if (after == index.by_begin.begin()) return nullptr;
  const RegionIndex::Entry& entry = std::prev(after)->second;
  return address < entry.end ? entry.region.lock() : nullptr;
}

HostRegion::~HostRegion() {
  RegionIndex& index = RegionIndex::Get();
  const std::lock_guard lock(index.mutex);
  index.by_begin.erase(layout.begin);
}

}  // namespace kvstore
