#include "worker/pipeline.h"

#include "protocol/helpers.h"

namespace kvstore {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr std::int64_t kBlockFloats = KeySpec::kBlockBytes / sizeof(float);
const std::uint64_t kBlockCredit = sizeof(Record) + KeySpec::kBlockBytes;

// Server 0 has the one shard, and server 1 its backup. Each gives credit for two blocks.
class PipelineTest : public testing::Test {
 protected:
  PipelineTest() {
    for (const ServerId server : {0, 1}) pipeline_.OnLinkUp(server, 2 * kBlockCredit);
  }

  Buffer Add(const std::string& key, int blocks, Op op, int priority = 0) {
    const NDArray array = NDArray::Zeros({blocks * kBlockFloats});
    names_[KeyIdOf(key)] = key;
    pipeline_.Add(TransferOf({.key = std::make_shared<KeySpec>(SpecOf(key, array.size())),
                              .op = op,
                              .sources = One(array),
                              .targets = One(array),
                              .settings = Pushes(op) ? SettingsOf("add") : nullptr,
                              .priority = priority},
                             pipeline_.map()));
    return ArrayAccess::Bytes(array);
  }

  // What goes out now, such as "push a0".
  std::vector<std::string> Sent() {
    pipeline_.Flush();
    std::vector<std::string> sent;
    for (const Outgoing& outgoing : pipeline_.effects().messages) {
      const Batch batch = ParseBatch(outgoing.message).value_or(Batch{});
      last_sent_ = outgoing;
      for (const Record& record : batch.records) {
        unanswered_.push_back(record);
        sent.push_back(absl::StrFormat("%s %s%d", Pushes(record.op) ? "push" : "pull",
                                       names_.at(record.key), record.block));
      }
    }
    pipeline_.effects().messages.clear();
    return sent;
  }

  void AnswerOldestPush() {
    const Message reply = Pack(ReplyRecord::To(unanswered_.front()), {}, {}, kBlockCredit);
    unanswered_.pop_front();
    pipeline_.OnBatch(0, ParseBatch(reply).value());
  }

  void HandOver() {
    map_.set_primary(0, 1);
    map_.set_backup(0, 0);
    pipeline_.SetMap(Parsed(map_));
  }

  proto::JobMap map_ = MapOf(1, 2, 1);
  Copier copier_{std::chrono::seconds(60)};
  Pipeline pipeline_{Parsed(map_), /*lane=*/0, /*epoch=*/0, copier_};
  Outgoing last_sent_{};
  std::map<KeyId, std::string> names_;
  std::deque<Record> unanswered_;
};

TEST_F(PipelineTest, CreditBoundsWhatIsOutAndHigherPriorityOvertakes) {
  Add("a", 4, Op::kPush);
  EXPECT_THAT(Sent(), ElementsAre("push a0", "push a1"));
  Add("b", 1, Op::kPush);
  Add("c", 1, Op::kPush, 1);
  EXPECT_THAT(Sent(), IsEmpty());
  for (const char* next : {"push c0", "push a2", "push a3", "push b0"}) {
    AnswerOldestPush();
    EXPECT_THAT(Sent(), ElementsAre(next));
  }
  EXPECT_EQ(pipeline_.effects().finished.size(), 1);
}

TEST_F(PipelineTest, BlockIsPulledAsSoonAsItsOwnPushIsAnswered) {
  Add("a", 2, Op::kPush);
  Add("a", 2, Op::kPull, 9);
  EXPECT_THAT(Sent(), ElementsAre("push a0", "push a1"));
  AnswerOldestPush();
  EXPECT_THAT(Sent(), ElementsAre("pull a0"));
}

TEST_F(PipelineTest, OnlyAnAwaitedReplyIsPlacedInTheUsersArray) {
  const Buffer array = Add("a", 2, Op::kPull);
  Sent();
  const auto place = [&](const Record& record, std::size_t size) {
    return pipeline_.Place(0, Pack(record, AllocateBuffer(size)).header, size).data;
  };
  Record reply = unanswered_.back();
  EXPECT_EQ(place(reply, KeySpec::kBlockBytes), array.data + KeySpec::kBlockBytes);
  EXPECT_EQ(place(reply, KeySpec::kBlockBytes + 4), nullptr);
  reply.block = 2;
  EXPECT_EQ(place(reply, KeySpec::kBlockBytes), nullptr);
  reply = unanswered_.back();
  ++reply.ticket;
  EXPECT_EQ(place(reply, KeySpec::kBlockBytes), nullptr);
}

TEST_F(PipelineTest, RequestStaysWithALiveServerUntilThatRefusesIt) {
  Add("a", 1, Op::kPush);
  Sent();
  HandOver();
  EXPECT_THAT(Sent(), IsEmpty());
  unanswered_.front().op = Op::kRefused;
  AnswerOldestPush();
  EXPECT_THAT(Sent(), ElementsAre("push a0"));
  EXPECT_EQ(last_sent_.to, 1);
  EXPECT_EQ(unanswered_.front().As<RequestRecord>().sequence, 0);
}

TEST_F(PipelineTest, RequestOfALostLinkIsSentAgainOnlyOnceTheVanHasLetGoOfItsMemory) {
  Add("a", 1, Op::kPush);
  Sent();
  Buffer in_the_van = std::exchange(last_sent_, {}).message.body;
  pipeline_.OnLinkDown(0);
  HandOver();
  EXPECT_THAT(Sent(), IsEmpty());
  in_the_van = {};
  EXPECT_THAT(Sent(), ElementsAre("push a0"));
  EXPECT_EQ(last_sent_.to, 1);
}

}  // namespace
}  // namespace kvstore
