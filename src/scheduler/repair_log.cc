#include "scheduler/repair_log.h"

#include "absl/strings/str_format.h"
#include "base/memory_limits.h"

namespace kvstore {

void RepairLog::NoteLoss(int promoted, Instant now) {
  promoting_ = {map_.version().number() + 1, promoted, now};
  NoteChange(now);
}

void RepairLog::NoteChange(Instant now) {
  if (!balancing_since_) balancing_since_ = now;
  if (!rebuilding_since_ && FewestCopies(map_) < map_.replicas()) rebuilding_since_ = now;
}

void RepairLog::NoteAdopted(MapVersion version, Instant now) {
  if (!promoting_ || version.number < promoting_->map_number) return;
  effects_.notices.push_back(absl::StrFormat("promoted the backups of %d shards in %s",
                                             promoting_->shards,
                                             FormatMilliseconds(now - promoting_->since)));
  promoting_.reset();
}

void RepairLog::NoteMove(bool at_goal, const Move& move, Instant now) {
  const bool degraded = FewestCopies(map_) < map_.replicas();
  if (rebuilding_since_ && !degraded) {
    effects_.notices.push_back("every shard has 2 copies again: rebuilt in " +
                               FormatMilliseconds(now - *rebuilding_since_));
  }
  if (!degraded || at_goal) rebuilding_since_.reset();
  if (!at_goal || !balancing_since_) return;
  if (move.unplaced_bytes > 0) {
    effects_.warnings.push_back(absl::StrFormat(
        "%d shards keep one copy, since the servers have no room for %s more. Start another "
        "server, or one more death could end the job.",
        std::ranges::count(map_.backup(), kNoServer), FormatMebibytes(move.unplaced_bytes)));
  } else if (degraded) {
    effects_.warnings.emplace_back(
        "one server is left, so each shard has one copy. Start another server, or its death will "
        "end the job.");
  } else {
    effects_.notices.push_back(
        absl::StrFormat("the shards are balanced over %d server(s), after %s",
                        LiveServers(map_).size(), FormatMilliseconds(now - *balancing_since_)));
  }
  balancing_since_.reset();
}

}  // namespace kvstore
