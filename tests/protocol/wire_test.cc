#include <algorithm>
#include <cstring>

#include "protocol/helpers.h"

namespace kvstore {
namespace {

TEST(BatchWriter, SmallPayloadsShareAMessageAndLargeOnesAreNotCopied) {
  BufferPool pool;
  std::vector<Outgoing> out;
  BatchWriter writer(3, pool, out);
  const auto sgd = SettingsOf("sgd");
  const Buffer large = AllocateBuffer(KeySpec::kBlockBytes);
  writer.Add({.key = 1, .op = Op::kPush}, Floats({1}), sgd);
  writer.Add({.key = 2, .op = Op::kPull}, {});
  writer.Add({.key = 3, .op = Op::kPush}, Floats({2, 3}), sgd);
  writer.Add({.key = 4, .op = Op::kPush}, large, sgd);
  ASSERT_EQ(out.size(), 2);
  EXPECT_EQ(out[0].to, 3);
  EXPECT_EQ(out[1].message.body.data, large.data);

  const Batch small = ParseBatch(out[0].message).value();
  ASSERT_EQ(small.records.size(), 3);
  ASSERT_EQ(small.notes.size(), 1);
  EXPECT_EQ(small.notes[0].encoded, sgd->encoded);
  EXPECT_EQ(small.offsets[2], kPayloadAlignment);
  EXPECT_EQ(std::memcmp(small.PayloadData(2), Floats({2, 3}).data, 8), 0);
}

TEST(BatchWriter, PayloadsThatLieAsABodyAreSentInPlace) {
  BufferPool pool;
  std::vector<Outgoing> out;
  BatchWriter writer(3, pool, out);
  const Buffer memory = Floats({1, 0, 2, 3, 9, 9, 4});
  for (const auto& [offset, size] : {std::pair(0, 4), {8, 8}, {24, 4}})
    writer.AddInPlace({.op = Op::kPush}, SliceOf(memory, offset, size), {});
  writer.Add({.op = Op::kPush}, Floats({5}));
  writer.Flush();
  ASSERT_EQ(out.size(), 3);
  EXPECT_EQ(ParseBatch(out[0].message).value().PayloadData(1), memory.data + 8);
  EXPECT_EQ(ParseBatch(out[1].message).value().PayloadData(0), memory.data + 24);
  EXPECT_EQ(std::memcmp(out[2].message.body.data, Floats({5}).data, 4), 0);
}

TEST(Batch, EveryTruncationAndExtensionIsRefused) {
  const Message whole = Pack({.key = 1, .op = Op::kPush}, Floats({1, 2}), SettingsOf("sgd"));
  ASSERT_TRUE(ParseBatch(whole).ok());
  for (std::size_t size = 0; size < whole.header.size(); ++size) {
    EXPECT_FALSE(ParseBatch({whole.header.substr(0, size), whole.body}).ok()) << size;
  }
  EXPECT_FALSE(ParseBatch({whole.header + "x", whole.body}).ok());
  EXPECT_FALSE(ParseBatch({whole.header, Floats({1})}).ok());
  EXPECT_FALSE(ParseBatch({whole.header, Floats({1, 2, 3})}).ok());
}

TEST(KeySpec, SizesAre64Bit) {
  proto::Key key;
  key.set_name("huge");
  key.set_dtype(static_cast<int>(DType::kFloat16));
  key.add_shape(3);
  key.add_shape(1'000'000'001);
  key.set_block_elements(1 << 17);
  const KeySpec spec = KeySpec::FromProto(key).value();
  const std::uint32_t last = spec.num_blocks() - 1;
  EXPECT_EQ(spec.ByteOffset(last) + spec.ByteCount(last), 6'000'000'006);
  key.add_shape(std::int64_t{1} << 40);
  EXPECT_FALSE(KeySpec::FromProto(key).ok());
}

// Every node of a job must place a key alike, whatever compiled it.
TEST(Placement, KeyIdsAreFixed) { EXPECT_EQ(KeyIdOf("fc1.weight"), 0xaa901a03a7db934aU); }

TEST(Control, OptionsOfEveryKindSurviveTheWire) {
  const Options options = {{"a", 0.1}, {"b", false}, {"c", "\xff text"}, {"d", {0.9, 0.999}}};
  proto::Settings parsed;
  ASSERT_TRUE(parsed.ParseFromString(ToProto("x", options).SerializeAsString()));
  EXPECT_EQ(OptionsOf(parsed), options);
}

TEST(Control, RanksAreWrittenAsRanges) {
  EXPECT_EQ(DescribeRanks(Role::kWorker, {4}), "worker 4");
  EXPECT_EQ(DescribeRanks(Role::kServer, {0, 1, 2, 5, 7, 8}), "servers 0-2, 5, 7-8");
}

}  // namespace
}  // namespace kvstore
