#include "node/event_loop.h"

#include "base/memory.h"
#include "base/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace kvstore {
namespace {

// The sanitizers abort at an allocation that cannot succeed.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

// Loses one connection in each poll.
class LosingVan final : public Van {
 public:
  explicit LosingVan(std::string reason) : reason_(std::move(reason)) {}

  std::string Listen(const std::string& address) override { return address; }
  Connection Connect(const std::string& /*address*/) override { return 0; }
  void Send(Connection /*to*/, Message /*message*/) override {}
  void Disconnect(Connection /*connection*/) override {}
  int PrepareToSleep() override { return -1; }
  bool Poll(Receiver& receiver) override {
    receiver.OnLost(++last_, reason_);
    return true;
  }

 private:
  const std::string reason_;
  Connection last_ = 0;
};

// Returns how a loop ends that would stop by itself after ten losses, `apart` from each other.
absl::Status AfterLosses(const std::string& reason, Duration apart) {
  struct Counter : EventLoop::Handler {
    absl::Status OnControl(Peer /*from*/, const proto::Control& /*message*/,
                           Instant /*now*/) override {
      return absl::OkStatus();
    }
    void OnLost(Peer /*peer*/, const absl::Status& /*reason*/, Instant /*now*/) override {
      if (++losses == 10) loop.Stop();
    }
    Instant OnTurn(Instant now) override {
      time += step;
      return now + step;
    }

    Duration step{};
    Instant time;
    int losses = 0;
    EventLoop loop{[this] { return time; }};
  } counter;
  counter.step = apart;
  counter.loop.AddVan(std::make_unique<LosingVan>(reason));
  return counter.loop.Run(counter);
}

TEST(EventLoop, FailsWhenItKeepsLosingConnectionsForWantOfMemory) {
  const std::string shortage(Catching([] { AllocateBuffer(std::size_t{1} << 60); }).message());
  const absl::Status status = AfterLosses(shortage, std::chrono::seconds(1));
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(std::string(status.message()), testing::EndsWith(shortage));

  EXPECT_TRUE(AfterLosses(shortage, std::chrono::minutes(1)).ok());
  EXPECT_TRUE(AfterLosses("the peer died", std::chrono::seconds(1)).ok());
}

#endif

}  // namespace
}  // namespace kvstore
