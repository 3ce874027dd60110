#include "worker/pipeline.h"

#include "base/status.h"
#include "gpu/helpers.h"
#include "protocol/helpers.h"

namespace kvstore {
namespace {

constexpr std::int64_t kBlockFloats = KeySpec::kBlockBytes / sizeof(float);
constexpr std::uint32_t kBlocks = 20;

// A push and pull in place of one GPU array, whose blocks all lie on server 0 at first.
class GpuPipeline : public testing::Test {
 protected:
  GpuPipeline() {
    for (const ServerId server : {0, 1}) pipeline_.OnLinkUp(server, 2 * KeySpec::kBlockBytes);
    array_.Wait();
    Rig::Get().host_bytes = 0;
    pipeline_.Add(TransferOf({.key = std::make_shared<KeySpec>(SpecOf("w", array_.size())),
                              .op = Op::kPushPull,
                              .sources = One(array_),
                              .targets = One(array_),
                              .settings = SettingsOf("add")},
                             pipeline_.map()));
  }

  // Runs until no copy is under way, and returns the batches that have gone out.
  std::vector<std::pair<ServerId, Batch>> Settle() {
    do {
      ThrowIfError(copier_.Drain());
      pipeline_.Flush();
    } while (copier_.busy());
    std::vector<std::pair<ServerId, Batch>> sent;
    for (const Outgoing& outgoing : std::exchange(pipeline_.effects().messages, {})) {
      if (auto batch = ParseBatch(outgoing.message); batch.ok())
        sent.emplace_back(outgoing.to, *batch);
    }
    return sent;
  }

  // Answers each block with twice what it pushed, until the transfer ends. Returns the blocks.
  std::vector<std::uint32_t> Serve(ServerId expected) {
    std::vector<std::uint32_t> blocks;
    for (auto sent = Settle(); !sent.empty(); sent = Settle()) {
      for (const auto& [server, batch] : sent) {
        EXPECT_EQ(server, expected);
        blocks.push_back(batch.records.at(0).block);
        const NDArray answer = NDArray::Wrap(batch.body.data, {kBlockFloats}, DType::kFloat32) * 2;
        const Message reply = Pack(ReplyRecord::To(batch.records[0]), ArrayAccess::Bytes(answer),
                                   {}, sizeof(Record) + answer.nbytes());
        pipeline_.OnBatch(server, ParseBatch(reply).value());
      }
    }
    EXPECT_EQ(pipeline_.effects().finished.size(), 1);
    EXPECT_TRUE(SameBits(array_, original_ * 2));
    return blocks;
  }

  const NDArray original_ = Noise({kBlocks * kBlockFloats}, 1);
  const NDArray array_ = original_.To(gpu(0));
  proto::JobMap map_ = MapOf(1, 2, 1);
  Copier copier_{std::chrono::seconds(60)};
  Pipeline pipeline_{Parsed(map_), /*lane=*/0, /*epoch=*/0, copier_};
};

TEST_F(GpuPipeline, FetchesOneWindowAheadOfItsCreditAndNoFurther) {
  EXPECT_EQ(Settle().size(), 2);
  EXPECT_EQ(Rig::Get().host_bytes, 4 * KeySpec::kBlockBytes);
}

TEST_F(GpuPipeline, FetchesAgainWhatALostServerHadOrWasAboutToGet) {
  Settle();
  pipeline_.OnLinkDown(0);
  map_.set_primary(0, 1);
  map_.set_backup(0, 0);
  pipeline_.SetMap(Parsed(map_));
  const std::vector<std::uint32_t> blocks = Serve(1);
  EXPECT_EQ(blocks.size(), kBlocks);
  EXPECT_TRUE(std::ranges::is_sorted(blocks));
}

}  // namespace
}  // namespace kvstore
