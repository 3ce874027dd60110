// What is read is what was saved, however it is split.

#include <limits>

#include "checkpoint/checksum.h"
#include "checkpoint/helpers.h"

namespace kvstore {
namespace {

using namespace std::string_literals;
using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

using Reading = CheckpointTest;

const auto kFloats = ElementsOf<float>;

TEST(Fixture, FormatVersionOneStaysReadable) {
  const Checkpoint saved = ValueOrThrow(Checkpoint::Open(kFixture));
  EXPECT_THAT(saved.Verify(), IsOk());
  EXPECT_EQ(saved.blob(), "epoch=3\0\xff\r\n"s);
  ASSERT_EQ(saved.keys().size(), 3);

  const SavedKey& counter = saved.keys()[0];
  EXPECT_EQ(counter.spec.name(), "counter");
  EXPECT_EQ(counter.spec.dtype(), DType::kInt64);
  EXPECT_THAT(counter.spec.shape(), IsEmpty());
  BlockImage image = ValueOrThrow(saved.Read(counter.spec, 0));
  EXPECT_THAT(ElementsOf<std::int64_t>(image.value), ElementsAre(9007199254740993));
  EXPECT_EQ(image.rule, "add");

  const SavedKey& weight = saved.keys()[1];
  EXPECT_EQ(weight.spec.name(), "fc.weight");
  EXPECT_THAT(weight.spec.shape(), ElementsAre(2, 3));
  EXPECT_EQ(weight.rounds, 9);
  image = ValueOrThrow(saved.Read(weight.spec, 0));
  EXPECT_THAT(kFloats(image.value), ElementsAre(-1.5, 0, 0.1F, 3));
  EXPECT_EQ(image.master.data, nullptr);
  ASSERT_EQ(image.state.size(), 3);
  EXPECT_THAT(kFloats(image.state[0]), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(kFloats(image.state[1]), ElementsAre(10, 20, 30, 40));
  EXPECT_EQ(image.state[2].data, nullptr);
  EXPECT_EQ(image.rule, "adam");
  EXPECT_EQ(image.step, 7);
  image = ValueOrThrow(saved.Read(weight.spec, 1));
  EXPECT_THAT(kFloats(image.value), ElementsAre(1e-40F, 6e30F));
  EXPECT_THAT(kFloats(image.state.at(0)), ElementsAre(5, 6));
  EXPECT_THAT(kFloats(image.state.at(1)), ElementsAre(50, 60));
  EXPECT_EQ(image.step, 6);

  const SavedKey& half = saved.keys()[2];
  EXPECT_EQ(half.spec.name(), "größe/half");
  EXPECT_EQ(half.spec.dtype(), DType::kFloat16);
  image = ValueOrThrow(saved.Read(half.spec, 0));
  EXPECT_THAT(ElementsOf<std::uint16_t>(image.value), ElementsAre(0x3c00, 0xc000, 0x3800));
  EXPECT_THAT(kFloats(image.master), ElementsAre(1.0001F, -2.0002F, 0.5));
  EXPECT_THAT(kFloats(image.state.at(0)), ElementsAre(0.25, 0.5, 0.75));
  image = ValueOrThrow(saved.Read(half.spec, 1));
  EXPECT_THAT(ElementsOf<std::uint16_t>(image.value), ElementsAre(0x4200, 0x7bff));
  EXPECT_EQ(image.master.data, nullptr);
  EXPECT_THAT(image.state, IsEmpty());
  EXPECT_EQ(image.rule, "");
}

TEST_F(Reading, AnyNameTypeAndShapeComesBack) {
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  const std::vector<std::string> names = {
      "w",     "w/0",    "w/0/value", "__metadata__", "../x",
      "\3777", "\\3777", "\0"s,       every_byte,     std::string(4096, '"')};
  const std::vector<Shape> shapes = {{}, {0}, {3, 0, 2}, {1}, {7}, {2, 3, 2}, {5}};
  Blocks blocks;
  for (std::size_t i = 0; i < names.size(); ++i) {
    Append(blocks, CountingBlocks(MakeKey(names[i], static_cast<DType>(i % 6), shapes[i % 7], 3),
                                  static_cast<std::int64_t>(i)));
  }
  for (SavedBlock& block : blocks) {
    block.image.rule = block.key->name();
    block.image.step = std::numeric_limits<std::int64_t>::max() - block.block;
    block.rounds = std::numeric_limits<std::uint64_t>::max() - block.block;
  }
  ASSERT_THAT(Save(path_, blocks, "", 3), IsOk());

  const Checkpoint saved = Open();
  EXPECT_EQ(saved.keys().size(), names.size());
  for (const SavedBlock& block : blocks) {
    const SavedKey* key = saved.Find(block.key->name());
    ASSERT_NE(key, nullptr);
    EXPECT_EQ(key->spec.ToProto().SerializeAsString(), block.key->ToProto().SerializeAsString());
    EXPECT_EQ(key->rounds, std::numeric_limits<std::uint64_t>::max());
    const BlockImage image = ValueOrThrow(saved.Read(key->spec, block.block));
    EXPECT_EQ(TextOf(image.value), TextOf(block.image.value));
    EXPECT_NE(image.value.data, nullptr);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(image.value.data) % 64, 0);
    EXPECT_EQ(image.rule, block.image.rule);
    EXPECT_EQ(image.step, block.image.step);
  }
}

TEST_F(Reading, AnySplitCanBeReadAsAnyOther) {
  const auto with_state = [](std::int64_t size, std::int64_t split) {
    const auto key = MakeKey("w", DType::kInt64, {size}, split);
    Blocks blocks = CountingBlocks(key);
    const Blocks state = CountingBlocks(key, -5);
    for (SavedBlock& block : blocks) block.image.state = {{}, state[block.block].image.value};
    return blocks;
  };
  // A chunk has 131,072 of these elements.
  const std::vector<std::pair<std::int64_t, std::vector<std::int64_t>>> cases = {
      {0, {1, 9}}, {12, {1, 3, 5, 12, 99}}, {300'001, {100'000, 131'072, 140'000, 300'001}}};
  for (const auto& [size, splits] : cases) {
    for (const std::int64_t saved_split : splits) {
      ASSERT_THAT(Save(path_, with_state(size, saved_split)), IsOk());
      const Checkpoint saved = Open();
      for (const std::int64_t read_split : splits) {
        SCOPED_TRACE(testing::Message() << saved_split << " as " << read_split);
        for (const SavedBlock& expected : with_state(size, read_split)) {
          const BlockImage image = ValueOrThrow(saved.Read(*expected.key, expected.block));
          EXPECT_TRUE(TextOf(image.value) == TextOf(expected.image.value));
          EXPECT_EQ(image.state.at(0).data, nullptr);
          EXPECT_TRUE(TextOf(image.state.at(1)) == TextOf(expected.image.state[1]));
        }
      }
    }
  }
}

TEST_F(Reading, JoinedBlocksFillInWhatSomeLack) {
  const auto floats = BufferOf<float>;
  Blocks blocks = CountingBlocks(MakeKey("w", DType::kBFloat16, {6}, 2));
  blocks[0].image = {blocks[0].image.value, {}, {floats({1, 2})}, "adam", 5};
  blocks[1].image = {
      blocks[1].image.value, floats({2.001F, 3.001F}), {{}, floats({3, 4})}, "adam", 6};
  blocks[2].image = {blocks[2].image.value, {}, {floats({8, 8}), {}, floats({9, 9})}, "other", 7};
  ASSERT_THAT(Save(path_, blocks), IsOk());

  const BlockImage image = ValueOrThrow(Open().Read(*MakeKey("w", DType::kBFloat16, {6}, 6), 0));
  EXPECT_EQ(image.rule, "adam");
  EXPECT_EQ(image.step, 5);
  EXPECT_THAT(kFloats(image.master), ElementsAre(0, 1, 2.001F, 3.001F, 4, 5));
  ASSERT_EQ(image.state.size(), 2);
  EXPECT_THAT(kFloats(image.state[0]), ElementsAre(1, 2, 0, 0, 0, 0));
  EXPECT_THAT(kFloats(image.state[1]), ElementsAre(0, 0, 3, 4, 0, 0));
}

TEST_F(Reading, ALayoutOfAnotherKeyIsRefused) {
  ASSERT_THAT(SaveVersion(1), IsOk());
  const Checkpoint saved = Open();
  EXPECT_EQ(saved.Find("v"), nullptr);
  EXPECT_THAT(saved.Read(*MakeKey("v", DType::kInt32, {6}, 2), 0),
              FailsWith(StatusCode::kNotFound, "no key 'v'"));
  EXPECT_THAT(saved.Read(*MakeKey("w", DType::kFloat32, {6}, 2), 0),
              FailsWith(StatusCode::kInvalidArgument, "has it as int32[6]"));
  EXPECT_THAT(saved.Read(*MakeKey("w", DType::kInt32, {2, 3}, 2), 0),
              FailsWith(StatusCode::kInvalidArgument, "is int32[2, 3]"));
  EXPECT_THAT(saved.Read(saved.keys()[0].spec, 3),
              FailsWith(StatusCode::kInvalidArgument, "no block 3"));
}

TEST_F(Reading, AnOpenCheckpointOutlivesTheNextSave) {
  ASSERT_THAT(SaveVersion(1), IsOk());
  const Checkpoint saved = Open();
  ASSERT_THAT(SaveVersion(2), IsOk());
  EXPECT_THAT(ElementsOf<std::int32_t>(ValueOrThrow(saved.Read(saved.keys()[0].spec, 2)).value),
              ElementsAre(104, 105));
}

// The fixture is too small to hold this part of the format in place.
TEST_F(Reading, EachMebibyteHasItsOwnChecksum) {
  constexpr std::size_t kMebibyte = 1 << 20;
  const Blocks blocks = CountingBlocks(MakeKey("w", DType::kInt64, {131'073}, 131'073));
  ASSERT_THAT(Save(path_, blocks), IsOk());
  const fs::path folder = path_ / Open().folder();
  const fs::path part = folder / *NamesIn(folder).rbegin();
  std::string bytes = ReadFile(part);
  const std::span value(blocks[0].image.value.data, blocks[0].image.value.size);
  EXPECT_THAT(bytes.substr(0, 1000), HasSubstr(checkpoint::ChecksumOf(value.first(kMebibyte)) +
                                               checkpoint::ChecksumOf(value.subspan(kMebibyte))));

  bytes.back() ^= 1;
  WriteFile(part, bytes);
  const auto halves = MakeKey("w", DType::kInt64, {131'073}, 70'000);
  EXPECT_THAT(Open().Read(*halves, 0), IsOk());
  EXPECT_THAT(Open().Read(*halves, 1), FailsWith(StatusCode::kDataLoss, "'w/0/value'"));
}

}  // namespace
}  // namespace kvstore
