#include "server/rounds.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace kvstore {
namespace {

constexpr int kRoundsAveraged = 16;
// The park delay, in rounds: twice as many as the blocks that a network link has in flight.
constexpr int kRoundsBeforeParking = 8;

}  // namespace

void Rounds::Contribute(Target target, Contribution contribution, Instant now) {
  const auto [key, block] = target;
  const int rank = contribution.rank;
  if (!block->open) {
    block->open.emplace(context_.num_workers(), contribution.record.epoch);
    ++key->open_rounds;
  } else if (Contribution* twin = block->open->Find(rank)) {
    // A duplicate counts once, and the answer goes to whichever was sent later.
    if (static_cast<std::int32_t>(contribution.record.ticket - twin->record.ticket) > 0) {
      twin->record.ticket = contribution.record.ticket;
    }
    return context_.sessions.GiveCredit(contribution.session, contribution.credit);
  }
  block->open->Add(std::move(contribution));
  Pace& pace = paces_[rank];
  ++pace.waiting;
  CloseIfComplete(target, now);
  if (!block->open) return key->timer.NoteProgress(now);
  target.NoteWait(rank, now);
  Contribution& waiting = *block->open->Find(rank);
  if (pace.ahead || !MayBeBorrowed(waiting.payload.size)) return context_.Park(waiting);
  waiting.unparked_id = ++last_unparked_id_;
  if (pace.unparked++ == 0) ++workers_unparked_;
  unparked_.push_back({now, key->spec->id(), block->index, rank, last_unparked_id_});
}

void Rounds::CloseIfComplete(Target target, Instant now) {
  std::optional<Round>& open = target.block->open;
  const auto absent = [&](int rank) {
    return context_.participation.Absent(rank, target.spec(), open->epoch());
  };
  if (!open || !open->Complete(absent)) return;
  // A longer gap means that the workers were computing, and says nothing about the link.
  if (const Duration gap = now - std::exchange(last_close_, now); gap < kLongestParkDelay) {
    between_closes_ += (gap - between_closes_) / kRoundsAveraged;
  }
  primary_.Apply(target, Close(target), now);
}

Round::Contributions Rounds::Close(Target target) {
  Round::Contributions round = std::move(*target.block->open).Close();
  target.block->open.reset();
  --target.key->open_rounds;
  for (Contribution& contribution : round) {
    ForgetUnparked(contribution);
    --paces_[contribution.rank].waiting;
    paces_[contribution.rank].ahead = false;
  }
  return round;
}

void Rounds::CloseCompleteRounds(StoredKey& key, Instant now) {
  if (key.open_rounds == 0) return;
  for (auto& [index, block] : key.blocks) CloseIfComplete({&key, &block}, now);
}

void Rounds::Review(Instant now) {
  directory_.ForEachKey([&](StoredKey& key) {
    if (key.open_rounds == 0) return;
    for (auto& [index, block] : key.blocks) {
      if (!block.open) continue;
      for (Contribution& contribution : Close({&key, &block})) {
        if (context_.sessions.Find(contribution.session) == nullptr) continue;
        if (context_.Leads(key.spec->id(), index)) {
          Contribute({&key, &block}, std::move(contribution), now);
        } else {
          context_.sessions.Refuse(contribution);
        }
      }
    }
  });
}

std::optional<Instant> Rounds::Park(Instant now) {
  for (; !unparked_.empty(); unparked_.pop_front()) {
    const Unparked& oldest = unparked_.front();
    Block* block = directory_.Find(oldest.key, oldest.block).block;
    Contribution* contribution =
        block != nullptr && block->open ? block->open->Find(oldest.rank) : nullptr;
    if (contribution == nullptr || contribution->unparked_id != oldest.id) continue;
    Pace& pace = paces_[oldest.rank];
    const Instant until = oldest.since + std::clamp(kRoundsBeforeParking * between_closes_,
                                                    kShortestParkDelay, kLongestParkDelay);
    pace.ahead |= now >= until || workers_unparked_ == context_.num_workers();
    if (!pace.ahead) return until;
    ForgetUnparked(*contribution);
    context_.Park(*contribution);
  }
  return std::nullopt;
}

void Rounds::ForgetUnparked(Contribution& contribution) {
  if (std::exchange(contribution.unparked_id, 0) != 0 &&
      --paces_[contribution.rank].unparked == 0) {
    --workers_unparked_;
  }
}

void Rounds::CheckStalls(Instant now) {
  context_.WithOneWarning([&] {
    directory_.ForEachKey([&](StoredKey& key) {
      if (key.open_rounds == 0) return;
      context_.CheckStall(key.timer, now,
                          [&](const std::string& waited) { return DescribeStall(key, waited); });
    });
  });
}

Stall Rounds::DescribeStall(StoredKey& key, const std::string& waited) {
  Block& block = std::ranges::find_if(key.blocks, [](const auto& each) {
                   return each.second.open.has_value();
                 })->second;
  std::vector<int> missing;
  for (int rank = 0; rank < context_.num_workers(); ++rank) {
    if (block.open->Find(rank) == nullptr &&
        !context_.participation.Absent(rank, *key.spec, block.open->epoch())) {
      missing.push_back(rank);
    }
  }
  const std::string what =
      absl::StrFormat("%s, round %d", key.spec->Label(), std::ranges::max(block.applied) + 1);
  return {
      what, missing,
      absl::StrFormat("%s: no push from %s for %s. Make every worker Push or Skip each key every "
                      "step, or Join when it runs out of data; or raise KVSTORE_TIMEOUT.",
                      what, DescribeRanks(Role::kWorker, missing), waited)};
}

}  // namespace kvstore
