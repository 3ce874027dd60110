// When dist_ssp answers a pull. In most of these, a worker that waited longer could deadlock with
// another, which waits for it at some other key.

#include "protocol/server_group.h"

namespace kvstore {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Two workers, and a bound of 0.
class StalenessTest : public testing::Test {
 protected:
  StalenessTest() { group_.Init(key_, Floats({0})); }

  // The steps from `first` up to `end`.
  void Push(int rank, std::uint64_t first, std::uint64_t end) {
    for (std::uint64_t step = first; step < end; ++step) {
      group_.Send(rank, {.key = key_.id(), .op = Op::kPush, .epoch = epoch_, .sequence = step},
                  Floats({1}), SettingsOf("add"));
      group_.DeliverAll();
    }
  }
  void PullAfter(int rank, std::uint64_t steps) {
    group_.Send(rank, {.key = key_.id(), .epoch = epoch_, .sequence = steps, .max_staleness = 0});
  }
  // The values of the pulls that have been answered since the last call.
  std::vector<float> Pulled() {
    group_.DeliverAll();
    std::vector<float> values;
    for (const ServerGroup::Answer& answer : group_.TakeAnswers()) {
      if (answer.record.op == Op::kPull)
        values.push_back(*reinterpret_cast<const float*>(answer.payload.data));
    }
    return values;
  }

  const KeySpec key_ = SpecOf("w", 1);
  ServerGroup group_{"dist_ssp", 2};
  std::uint32_t epoch_ = 0;
};

TEST_F(StalenessTest, AWaitingPullIsRefusedByADeposedPrimaryAndWaitsAtItsSuccessor) {
  Push(0, 0, 2);
  Push(1, 0, 1);
  PullAfter(0, 2);
  EXPECT_THAT(Pulled(), IsEmpty());
  group_.SetCopies({1, 0});
  const std::vector<ServerGroup::Answer> answers = group_.TakeAnswers();
  ASSERT_EQ(answers.size(), 1);
  EXPECT_EQ(answers[0].record.op, Op::kRefused);

  PullAfter(0, 2);
  EXPECT_THAT(Pulled(), IsEmpty());
  Push(1, 1, 2);
  EXPECT_THAT(Pulled(), ElementsAre(4));
}

TEST_F(StalenessTest, AWorkerThatJoinsIsWaitedForUntilItsPushesHaveEnded) {
  Push(0, 0, 3);
  PullAfter(0, 3);
  proto::Control notice;
  notice.mutable_sit_out()->add_busy(key_.id());
  group_.Tell(1, notice);
  Push(1, 0, 1);
  EXPECT_THAT(Pulled(), IsEmpty());
  notice.mutable_release()->add_keys(key_.id());
  group_.Tell(1, notice);
  EXPECT_THAT(Pulled(), ElementsAre(4));
}

TEST_F(StalenessTest, AReplacementWaitsByItsOwnStepAndNotByItsPredecessors) {
  Push(0, 0, 1);
  Push(1, 0, 4);
  group_.SetWorker(1, proto::NodeSlot::PRESENT);
  Push(1, 0, 1);
  PullAfter(1, 1);
  EXPECT_THAT(Pulled(), ElementsAre(5));

  Push(1, 1, 2);
  PullAfter(1, 2);
  EXPECT_THAT(Pulled(), IsEmpty());
  Push(0, 1, 2);
  EXPECT_THAT(Pulled(), ElementsAre(6));
}

TEST_F(StalenessTest, TheStepsThatANewcomerHasMissedHoldUpNeitherItNorTheOthers) {
  group_.SetWorker(1, proto::NodeSlot::DEAD);
  Push(0, 0, 3);
  group_.SetWorker(1, proto::NodeSlot::PRESENT);
  // A copy that has been sent the whole block knows it too.
  group_.SetCopies({0, 1, 2});
  group_.DeliverAll();
  group_.SetCopies({2, 1});
  PullAfter(0, 3);
  EXPECT_THAT(Pulled(), ElementsAre(3));
  Push(1, 0, 1);
  PullAfter(1, 1);
  EXPECT_THAT(Pulled(), ElementsAre(4));

  Push(0, 3, 5);
  PullAfter(0, 5);
  EXPECT_THAT(Pulled(), IsEmpty());
}

TEST_F(StalenessTest, PushesThatANewcomerRepeatsAfterAMeetingAreItsTurnsOnEveryCopy) {
  Push(1, 0, 2);
  group_.SetWorker(1, proto::NodeSlot::DEAD);
  ++epoch_;
  group_.SetWorker(1, proto::NodeSlot::PRESENT);
  Push(0, 0, 1);
  PullAfter(0, 1);
  EXPECT_THAT(Pulled(), IsEmpty());
  Push(1, 0, 1);
  EXPECT_THAT(Pulled(), ElementsAre(3));

  group_.SetCopies({1, 0});
  Push(0, 1, 2);
  PullAfter(0, 2);
  EXPECT_THAT(Pulled(), ElementsAre(4));
  Push(0, 2, 3);
  PullAfter(0, 3);
  EXPECT_THAT(Pulled(), IsEmpty());
}

}  // namespace
}  // namespace kvstore
