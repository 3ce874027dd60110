#include "sim/world.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"

namespace kvstore::sim {

bool World::Later(const Event& a, const Event& b) {
  return std::tie(a.when, a.order) > std::tie(b.when, b.order);
}

void World::At(Instant when, std::function<void()> event) {
  events_.push_back({std::max(when, now_), next_order_++, std::move(event)});
  std::ranges::push_heap(events_, Later);
}

bool World::RunNextEvent() {
  if (events_.empty()) return false;
  std::ranges::pop_heap(events_, Later);
  const Event event = std::move(events_.back());
  events_.pop_back();
  now_ = event.when;
  Mix(age().count());
  actor_ = "";
  event.run();
  return true;
}

void World::Trace(std::string_view text) {
  if (!tracing()) return;
  const std::chrono::duration<double> seconds = age();
  *trace_ << absl::StrFormat("%10.6f %-12s ", seconds.count(), std::string(actor_)) << text << '\n';
}

void World::Fingerprint(std::string_view bytes) { Mix(std::hash<std::string_view>()(bytes)); }

void World::Violate(const std::string& promise) {
  if (!violation_.empty()) return;
  Trace("VIOLATION: " + promise);
  violation_ = promise;
}

}  // namespace kvstore::sim
