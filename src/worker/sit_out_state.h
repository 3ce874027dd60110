#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "worker/transfer.h"

namespace kvstore {

// Whether a worker takes part in the rounds of the current epoch, and what it must tell the servers
// when it sits out. This is the worker's side of the server's Participation. Pipeline owns it, and
// uses it on the lane's thread.
class SitOutState {
 public:
  explicit SitOutState(std::uint32_t epoch) : epoch_(epoch) {}

  std::uint32_t epoch() const { return epoch_; }
  bool sitting_out() const { return sitting_out_; }

  void SitOut(bool for_good) {
    sitting_out_ = holding_ = true;
    for_good_ = for_good;
  }
  // The notice excepts the `busy` keys, which still have transfers. Waiting for those first could
  // deadlock: their rounds may need a worker that waits for this one to sit out another key.
  Message Notice(const std::vector<KeyId>& busy) const {
    proto::Control message;
    message.mutable_sit_out()->set_epoch(epoch_);
    message.mutable_sit_out()->set_for_good(for_good_);
    message.mutable_sit_out()->mutable_busy()->Assign(busy.begin(), busy.end());
    return Encode(message);
  }
  // The key's last transfer has ended, so the next release tells the servers to go on without it.
  void OnKeyIdle(KeyId key) {
    if (sitting_out_) release_.mutable_release()->add_keys(key);
  }
  std::optional<Message> TakeRelease() {
    if (!release_.has_release()) return std::nullopt;
    return Encode(std::exchange(release_, {}));
  }
  void NextEpoch() {
    // Every round of the epoch has closed, and a late release would apply to the next one's notice.
    release_.Clear();
    sitting_out_ = false;
    ++epoch_;
  }

  // From SitOut until Resume, new transfers are held, except those of collective calls.
  bool MustHold(const Transfer& transfer) const {
    return holding_ && !IsScratch(transfer.parts.front().key->id());
  }
  void Hold(std::shared_ptr<Transfer> transfer) { held_.push_back(std::move(transfer)); }
  std::vector<std::shared_ptr<Transfer>> Resume() {
    holding_ = false;
    return std::exchange(held_, {});
  }

 private:
  std::uint32_t epoch_;
  bool sitting_out_ = false;
  bool for_good_ = false;
  bool holding_ = false;
  std::vector<std::shared_ptr<Transfer>> held_;
  proto::Control release_;
};

}  // namespace kvstore
