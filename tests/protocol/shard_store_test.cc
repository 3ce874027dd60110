#include "server/shard_store.h"

#include <cstring>

#include "protocol/helpers.h"

namespace kvstore {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Opens a session for each worker, whose id is its rank plus 1, and gives the key its first value.
void SetUpKey(ShardStore& store, const KeySpec& key) {
  for (int rank = static_cast<int>(store.sessions().all().size());
       rank < store.map()->proto().workers_size(); ++rank) {
    store.Open(Role::kWorker, rank);
  }
  proto::Control introduce;
  *introduce.mutable_introduce()->add_keys() = key.ToProto();
  EXPECT_TRUE(store.OnControl(1, introduce, At(0s)).ok());
  const Message init = Pack({.key = key.id(), .op = Op::kInit}, Floats({0}));
  EXPECT_TRUE(store.OnBatch(1, ParseBatch(init).value(), At(0s)).ok());
}

class ShardStoreTest : public testing::Test {
 protected:
  // What the store has sent since the last call.
  struct Sent {
    std::vector<int> answered;
    std::vector<float> values;
    std::array<std::uint64_t, 3> credit{};
  };

  ShardStoreTest() {
    SetUpKey(store_, key_);
    Drain();
  }

  absl::Status Deliver(int rank, const Message& message, Duration when = 0s) {
    return store_.OnBatch(rank + 1, ParseBatch(message).value(), At(when));
  }

  absl::Status Push(int rank, const Buffer& gradient, std::uint64_t sequence = 0,
                    Duration when = 0s, const Options& options = {}) {
    const RequestRecord record{.key = key_.id(), .op = Op::kPushPull, .sequence = sequence};
    return Deliver(rank, Pack(record, gradient, SettingsOf("add", options)), when);
  }

  Sent Drain() {
    store_.Flush();
    Sent sent;
    for (const auto& [session, message] : std::exchange(store_.effects().to_sessions, {})) {
      const absl::StatusOr<Batch> batch = ParseBatch(message);
      if (!batch.ok()) continue;
      sent.credit.at(session - 1) += batch->credit;
      if (!batch->records.empty()) sent.answered.push_back(session - 1);
      if (batch->body.size > 0) std::memcpy(&sent.values.emplace_back(), batch->body.data, 4);
    }
    return sent;
  }

  const KeySpec key_ = SpecOf("w", 1);
  const Config config_{.tuning = {.most_keys = 2}};
  ShardStore store_{config_, 0, Parsed(MapOf(3, 1)), Registry()};
};

TEST_F(ShardStoreTest, PassingALimitEndsTheJobOnlyIfAWorkerDoesIt) {
  const auto introduce = [&](SessionId from, const KeySpec& key) {
    proto::Control message;
    *message.mutable_introduce()->add_keys() = key.ToProto();
    return std::string(store_.OnControl(from, message, At(0s)).message());
  };
  const SessionId reader = store_.Open(Role::kReader, -1);
  EXPECT_EQ(introduce(1, SpecOf("second", 1)), "");
  EXPECT_THAT(introduce(reader, SpecOf("third", 1)), HasSubstr("3 keys, and a job may have 2"));
  EXPECT_THAT(introduce(reader, SpecOf("w", 7)), HasSubstr("exists as float32[1]"));
  EXPECT_TRUE(absl::IsResourceExhausted(store_.Place(reader, "", std::size_t{1} << 51).status()));
  EXPECT_FALSE(store_.effects().failure);

  EXPECT_FALSE(store_.Place(1, "", std::size_t{1} << 51).ok());
  EXPECT_THAT(std::string(store_.effects().failure.value().status.message()),
              HasSubstr("is more than the memory of server 0"));
}

TEST_F(ShardStoreTest, GoodbyesAreReportedTogetherAtTheNextTick) {
  proto::Control goodbye;
  goodbye.mutable_goodbye();
  for (const SessionId worker : {1, 2}) EXPECT_TRUE(store_.OnControl(worker, goodbye, At(0s)).ok());
  EXPECT_FALSE(store_.effects().map_ack_changed);
  store_.CheckStalls(At(100ms));
  EXPECT_TRUE(std::exchange(store_.effects().map_ack_changed, false));
  EXPECT_EQ(store_.map_ack().departed_size(), 2);
  store_.CheckStalls(At(200ms));
  EXPECT_FALSE(store_.effects().map_ack_changed);
}

TEST_F(ShardStoreTest, SumGoesInRankOrderWhateverTheArrival) {
  // In float32, (1e8 + 1) - 1e8 is 0, and (-1e8 + 1e8) + 1 is 1.
  ASSERT_TRUE(Push(2, Floats({-1e8})).ok());
  ASSERT_TRUE(Push(0, Floats({1e8})).ok());
  ASSERT_TRUE(Push(1, Floats({1})).ok());
  EXPECT_THAT(Drain().values, ElementsAre(0, 0, 0));
}

TEST_F(ShardStoreTest, DuplicateCannotStandInForAWorker) {
  for (const int rank : {0, 0, 1}) ASSERT_TRUE(Push(rank, Floats({1})).ok());
  EXPECT_THAT(Drain().answered, IsEmpty());
  ASSERT_TRUE(Push(2, Floats({1})).ok());
  EXPECT_THAT(Drain().values, ElementsAre(3, 3, 3));
}

TEST_F(ShardStoreTest, PushThatIsSentAgainIsAnsweredAndNotApplied) {
  for (const int rank : {0, 1, 2}) ASSERT_TRUE(Push(rank, Floats({1})).ok());
  Drain();
  ASSERT_TRUE(Push(1, Floats({100})).ok());
  EXPECT_THAT(Drain().values, ElementsAre(3));
}

TEST_F(ShardStoreTest, PushAfterOneThatThisCopyLacksFailsTheJob) {
  ASSERT_TRUE(Push(0, Floats({1}), /*sequence=*/1).ok());
  ASSERT_TRUE(store_.effects().failure);
  EXPECT_TRUE(absl::IsDataLoss(store_.effects().failure->status));
}

TEST_F(ShardStoreTest, CreditAndBorrowedMemoryReturnAtParkingAndNotAtTheRoundsEnd) {
  const std::uint64_t cost = sizeof(Record) + 4;
  const Buffer borrowed = Floats({5});
  ASSERT_TRUE(Push(0, borrowed).ok());
  EXPECT_EQ(store_.Park(At(0s)), At(Rounds::kShortestParkDelay));
  EXPECT_THAT(Drain().credit, ElementsAre(0, 0, 0));
  EXPECT_GT(borrowed.owner.use_count(), 1);

  EXPECT_EQ(store_.Park(At(Rounds::kShortestParkDelay)), std::nullopt);
  EXPECT_THAT(Drain().credit, ElementsAre(cost, 0, 0));
  EXPECT_EQ(borrowed.owner.use_count(), 1);

  std::memset(borrowed.data, 0, borrowed.size);
  for (const int rank : {1, 2}) ASSERT_TRUE(Push(rank, Floats({1})).ok());
  const Sent sent = Drain();
  EXPECT_THAT(sent.credit, ElementsAre(0, cost, cost));
  EXPECT_THAT(sent.values, ElementsAre(7, 7, 7));
}

TEST_F(ShardStoreTest, GraceGrowsWhileRoundsAreSlowToClose) {
  Duration now = 0s;
  std::uint64_t round = 0;
  const auto grace_after_rounds_every = [&](Duration gap) {
    Duration grace{};
    for (int i = 0; i < 200; ++i, ++round) {
      now += gap;
      for (const int rank : {0, 1, 2}) {
        EXPECT_TRUE(Push(rank, Floats({1}), round, now).ok());
        if (rank == 0) grace = store_.Park(At(now)).value_or(At(now)) - At(now);
      }
    }
    return std::chrono::round<std::chrono::milliseconds>(grace);
  };
  EXPECT_EQ(grace_after_rounds_every(1s), Rounds::kShortestParkDelay);
  EXPECT_EQ(grace_after_rounds_every(10ms), 80ms);
  EXPECT_EQ(grace_after_rounds_every(100ms), Rounds::kLongestParkDelay);
  EXPECT_EQ(grace_after_rounds_every(1ms), Rounds::kShortestParkDelay);
}

TEST(ShardStore, WorkersThatWaitForEachOtherAreParkedAtOnce) {
  const Config config;
  ShardStore store(config, 0, Parsed(MapOf(2, 1)), Registry());
  for (const char* name : {"0", "1"}) SetUpKey(store, SpecOf(name, 1));
  const std::array gradients = {Floats({1}), Floats({1})};
  for (const int rank : {0, 1}) {
    const Record push{.key = KeyIdOf(std::to_string(rank)), .op = Op::kPush};
    Batch batch = ParseBatch(Pack(push, gradients.at(rank), SettingsOf("add"))).value();
    ASSERT_TRUE(store.OnBatch(rank + 1, std::move(batch), At(0s)).ok());
    store.Park(At(0s));
    EXPECT_EQ(gradients[0].owner.use_count(), rank == 0 ? 2 : 1);
  }
}

TEST_F(ShardStoreTest, BadRecordsAreRefusedWithNoEffect) {
  EXPECT_FALSE(Push(0, Floats({1, 2})).ok());
  EXPECT_FALSE(Deliver(0, Pack({.key = key_.id(), .op = Op::kConfirm})).ok());
  EXPECT_FALSE(Deliver(0, Pack({.key = key_.id(), .op = Op::kPush}, Floats({1}))).ok());
  EXPECT_FALSE(Deliver(0, Pack({.key = key_.id(), .block = 1})).ok());
  EXPECT_FALSE(Deliver(0, Pack({.key = key_.id() + 1})).ok());
  EXPECT_FALSE(Deliver(1, Pack({.key = key_.id(), .op = Op::kInit}, Floats({9}))).ok());
  for (const int rank : {0, 1, 2}) ASSERT_TRUE(Push(rank, Floats({2})).ok());
  EXPECT_THAT(Drain().values, ElementsAre(6, 6, 6));
  EXPECT_FALSE(store_.effects().failure);
}

TEST_F(ShardStoreTest, StallWarnsAndThenFailsCountingFromTheLastPush) {
  ASSERT_TRUE(Push(1, Floats({1})).ok());
  store_.CheckStalls(At(29s));
  EXPECT_THAT(store_.effects().warnings, IsEmpty());
  store_.CheckStalls(At(30s));
  EXPECT_THAT(store_.effects().warnings,
              ElementsAre(HasSubstr("key 'w', round 1: no push from workers 0, 2 for 30 s")));
  ASSERT_TRUE(Push(0, Floats({1}), 0, 100s).ok());
  store_.CheckStalls(At(699s));
  EXPECT_FALSE(store_.effects().failure);
  store_.CheckStalls(At(700s));
  ASSERT_TRUE(store_.effects().failure);
  EXPECT_EQ(store_.effects().failure->culprit, (NodeId{Role::kWorker, 2}));
}

// The job's timeout is 600 s.
class StallTest : public ShardStoreTest {
 protected:
  // Worker 1 sends `request` on a new connection every 100 s, from `start` until the job fails.
  // Returns how long that takes.
  std::chrono::seconds::rep SecondsToFail(const Message& request, Duration start = 0s) {
    std::chrono::seconds waited = 0s;
    for (; waited < 2000s; waited += 100s) {
      const Instant now = At(start + waited);
      store_.Close(session_, now);
      store_.CheckStalls(now);
      session_ = store_.Open(Role::kWorker, 1);
      EXPECT_TRUE(Send(request, now).ok());
      store_.CheckStalls(now);
      if (store_.effects().failure) break;
    }
    return waited.count();
  }

  absl::Status Send(const Message& request, Instant now) {
    if (auto batch = ParseBatch(request); batch.ok())
      return store_.OnBatch(session_, *std::move(batch), now);
    proto::Control control;
    EXPECT_TRUE(control.ParseFromString(std::string(ParseFrame(request.header)->content)));
    return store_.OnControl(session_, control, now);
  }

  Message PushOf(std::uint64_t sequence) const {
    return Pack(RequestRecord{.key = key_.id(), .op = Op::kPush, .sequence = sequence}, Floats({1}),
                SettingsOf("add"));
  }

  SessionId session_ = 2;
};

TEST_F(StallTest, APushThatIsSentAgainIsNoProgress) { EXPECT_EQ(SecondsToFail(PushOf(0)), 600); }

TEST_F(StallTest, AnotherWorkersLostConnectionIsNoProgress) {
  ASSERT_TRUE(Push(0, Floats({1})).ok());
  store_.Close(session_, At(500s));
  store_.CheckStalls(At(600s));
  EXPECT_TRUE(store_.effects().failure);
}

TEST_F(StallTest, TheNextRoundHasItsOwnTime) {
  for (const int rank : {0, 1, 2}) ASSERT_TRUE(Push(rank, Floats({1})).ok());
  EXPECT_EQ(SecondsToFail(PushOf(1), /*start=*/1000s), 600);
}

TEST_F(StallTest, ALateWorkersReplacementHasItsOwnTime) {
  ASSERT_TRUE(Send(PushOf(0), At(0s)).ok());
  proto::JobMap map = store_.map()->proto();
  map.mutable_version()->set_number(2);
  map.mutable_workers(0)->set_since(2);
  store_.SetMap(Parsed(map), At(500s));
  EXPECT_EQ(SecondsToFail(PushOf(0), /*start=*/500s), 600);
}

TEST_F(StallTest, AskingAgainForAKeyIsNoProgress) {
  proto::Control find;
  *find.mutable_find_keys()->add_keys() = SpecOf("late", 1).ToProto();
  EXPECT_EQ(SecondsToFail(Encode(find)), 600);
}

TEST_F(StallTest, AskingAgainForAFirstValueIsNoProgress) {
  proto::Control introduce;
  *introduce.mutable_introduce()->add_keys() = SpecOf("late", 1).ToProto();
  ASSERT_TRUE(store_.OnControl(1, introduce, At(0s)).ok());
  EXPECT_EQ(SecondsToFail(Pack({.key = KeyIdOf("late"), .op = Op::kPull})), 600);
}

TEST_F(ShardStoreTest, DisagreementOnSettingsWarnsOnce) {
  for (const int round : {0, 1}) {
    for (const int rank : {0, 1, 2}) {
      ASSERT_TRUE(Push(rank, Floats({1}), round, 0s, {{"mean", rank > 0}}).ok());
    }
  }
  EXPECT_THAT(store_.effects().warnings,
              ElementsAre(HasSubstr("worker 0 pushed with add(mean=false), but worker 1")));
}

}  // namespace
}  // namespace kvstore
