// The steps of a save, and what they do to the directory.

#include <stdexcept>
#include <thread>

#include "checkpoint/file_calls.h"
#include "checkpoint/helpers.h"

namespace kvstore {
namespace {

using namespace std::string_literals;
using absl::StatusCode;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

class Saving : public CheckpointTest {
 protected:
  std::string Begin() const { return ValueOrThrow(BeginSave(path_)); }
  std::vector<std::string> Write(const std::string& folder, const Blocks& blocks) const {
    return ValueOrThrow(WriteParts(path_, folder, blocks, 2));
  }
};

TEST_F(Saving, EachSaveReplacesTheLast) {
  path_ /= "made/on demand/";
  for (int version = 1; version <= 11; ++version) {
    ASSERT_THAT(SaveVersion(version), IsOk());
    EXPECT_EQ(SavedVersion(), version);
    ExpectNoLeftovers();
  }
  EXPECT_THAT(Open().folder(), StartsWith("kvstore-0000000011-"));
}

// Small arrays are gathered into larger writes, and a large one passes them by.
TEST_F(Saving, ManySmallKeysAmongLargeOnesKeepTheirValues) {
  Blocks blocks;
  for (int i = 0; i < 1500; ++i) {
    const std::int64_t size = i % 700 == 1 ? 20'000 : i % 200;
    const auto key = MakeKey(std::to_string(i), DType::kInt32, {size}, 20'000);
    Append(blocks, CountingBlocks(key, i));
  }
  ASSERT_THAT(Save(path_, blocks, "", /*writers=*/1), IsOk());
  const Checkpoint saved = Open();
  for (const SavedBlock& block : blocks) {
    ASSERT_EQ(TextOf(ValueOrThrow(saved.Read(*block.key, block.block)).value),
              TextOf(block.image.value));
  }
}

TEST_F(Saving, WritersRunAtOnceAndMayHaveNoBlocks) {
  const std::string folder = Begin();
  const Blocks blocks = Model(4);
  std::vector<std::string> receipts(8);
  {
    std::vector<std::jthread> writers;
    writers.reserve(receipts.size());
    for (int writer = 0; writer < std::ssize(receipts); ++writer) {
      writers.emplace_back([&, writer] {
        const Blocks own = writer < std::ssize(blocks) ? Blocks{blocks[writer]} : Blocks{};
        receipts[writer] = ValueOrThrow(WritePart(path_, folder, writer, own, {}));
      });
    }
  }
  ASSERT_THAT(PublishSave(path_, folder, receipts, "4"), IsOk());
  EXPECT_EQ(SavedVersion(), 4);
}

TEST_F(Saving, EveryCallCanBeRepeatedAfterALostReply) {
  Begin();
  const std::string folder = Begin();
  const std::vector<std::string> receipts = Write(folder, Model(1));
  EXPECT_EQ(Write(folder, Model(1)), receipts);
  EXPECT_NE(Write(folder, Model(2)), receipts);
  ASSERT_THAT(PublishSave(path_, folder, receipts, "1"), IsOk());
  EXPECT_THAT(PublishSave(path_, folder, receipts, "1"), IsOk());

  EXPECT_THAT(PublishSave(path_, folder, receipts, "2"),
              FailsWith(StatusCode::kFailedPrecondition, "is over"));
  EXPECT_THAT(WritePart(path_, folder, 0, Model(2), {}),
              FailsWith(StatusCode::kFailedPrecondition, "is over"));
  EXPECT_EQ(SavedVersion(), 1);
  ExpectNoLeftovers();
}

TEST_F(Saving, PublishingLeavesAHigherSaveRunning) {
  const std::string lower = Begin();
  const std::string higher = Begin();
  const std::vector<std::string> receipts = Write(higher, Model(2));
  ASSERT_THAT(PublishSave(path_, lower, Write(lower, Model(1)), "1"), IsOk());
  ASSERT_THAT(PublishSave(path_, higher, receipts, "2"), IsOk());
  EXPECT_EQ(SavedVersion(), 2);
}

TEST_F(Saving, StorageThatIsNotSharedIsNamed) {
  const std::string folder = Begin();
  const fs::path other_host = root_ / "other";
  EXPECT_THAT(WritePart(other_host, folder, 1, {}, {}),
              FailsWith(StatusCode::kFailedPrecondition, "do not share storage"));
  EXPECT_FALSE(fs::exists(other_host));

  // As if the directory were copied between hosts from time to time.
  fs::copy(path_, other_host, fs::copy_options::recursive);
  const std::string receipt = ValueOrThrow(WritePart(other_host, folder, 1, Model(1), {}));
  EXPECT_THAT(PublishSave(path_, folder, {receipt}, ""),
              FailsWith(StatusCode::kFailedPrecondition, "do not share storage"));
}

// As on NFS, a name shows only once the host has opened its directory, and here not at once.
TEST_F(Saving, AServerWaitsForWhatAnotherHasMade) {
  const std::string folder = Begin();
  const std::vector<std::string> receipts = Write(folder, Model(1));
  const fs::path part = path_ / folder / *NamesIn(path_ / folder).begin();
  for (const fs::path& late : {path_ / folder, part}) {
    fs::rename(late, root_ / "hidden");
    int looks = 0;
    const FileCallHook hook([&](const std::string& call, const fs::path& path) {
      if (call == "open" && path == late.parent_path() && ++looks == 3) {
        fs::rename(root_ / "hidden", late);
      }
      return 0;
    });
    AwaitSave(path_, folder, receipts, std::chrono::minutes(1), {});
    ASSERT_TRUE(fs::exists(late));
  }
  EXPECT_THAT(PublishSave(path_, folder, receipts, "1"), IsOk());

  // Storage that is not shared ends the wait by its deadline, and so does a cancelled call.
  AwaitSave(root_ / "other", folder, receipts, std::chrono::milliseconds(100), {});
  AwaitSave(root_ / "other", folder, receipts, std::chrono::hours(1), [] { return false; });
}

TEST_F(Saving, PartsThatAreNotWholeAreNotPublished) {
  ASSERT_THAT(SaveVersion(1), IsOk());
  const Blocks model = Model(2);
  const Blocks wider = CountingBlocks(MakeKey("w", DType::kInt64, {6}, 2));
  const std::vector<std::pair<Blocks, std::string>> cases = {
      {{model[0], model[2]}, "no part holds block 1 of key 'w'"},
      {{model[0], model[1]}, "no part holds block 2 of key 'w'"},
      {{model[0], model[1], model[2], model[2]}, "block 2 of key 'w' twice"},
      {{model[0], model[1], wider[2]}, "disagree on the type"},
  };
  for (const auto& [blocks, cause] : cases) {
    EXPECT_THAT(Save(path_, blocks), FailsWith(StatusCode::kInvalidArgument, cause));
    EXPECT_EQ(SavedVersion(), 1);
    ExpectNoLeftovers();
  }
}

TEST_F(Saving, ImpossibleBlocksAreRefused) {
  const std::string folder = Begin();
  const auto write_changed = [&](const std::function<void(SavedBlock&)>& change) {
    Blocks blocks = Model(1);
    change(blocks[1]);
    return WritePart(path_, folder, 0, blocks, {});
  };
  const auto refused = [](const char* cause) {
    return FailsWith(StatusCode::kInvalidArgument, cause);
  };
  EXPECT_THAT(write_changed([](auto& b) { b.key = nullptr; }), refused("no key"));
  EXPECT_THAT(write_changed([](auto& b) { b.block = 0; }), refused("twice"));
  EXPECT_THAT(write_changed([](auto& b) { b.block = 3; }), refused("no such block"));
  EXPECT_THAT(write_changed([](auto& b) { b.image.step = -1; }), refused("negative"));
  EXPECT_THAT(write_changed([](auto& b) { b.image.value.data = nullptr; }), refused("size"));
  EXPECT_THAT(write_changed([](auto& b) { b.image.state = {AllocateBuffer(4)}; }), refused("size"));
  EXPECT_THAT(write_changed([](auto& b) { b.image.master = b.image.value; }), refused("master"));
}

TEST_F(Saving, BadReceiptsAreRefused) {
  const std::string foreign = Write(Begin(), Model(1))[0];
  const std::string folder = Begin();
  std::string escaping = Write(folder, Model(1))[0];
  escaping.replace(escaping.find("part-0"), 6, "part-0/../../part-0");
  for (const std::string& receipt :
       {""s, "\xff"s, "[]"s, std::string(100'000, '['), foreign, escaping}) {
    EXPECT_THAT(PublishSave(path_, folder, {receipt}, ""),
                FailsWith(StatusCode::kInvalidArgument, "receipt"));
  }
}

TEST_F(Saving, TheBlobIsAnyBytesUpToItsLimit) {
  std::string blob = "\0\xff\""s;
  blob.resize(kMaxBlobBytes, '\x80');
  ASSERT_THAT(Save(path_, {}, blob), IsOk());
  EXPECT_THAT(Save(path_, {}, blob + "x"), FailsWith(StatusCode::kInvalidArgument, "8388608"));
  EXPECT_TRUE(Open().blob() == blob);
  EXPECT_THAT(Open().keys(), IsEmpty());
}

TEST_F(Saving, ProgressCanCancelEvenWithinOneBlock) {
  const std::string folder = Begin();
  const Blocks block = CountingBlocks(MakeKey("w", DType::kInt64, {1 << 19}, 1 << 19));
  int cancelled = 0;
  for (;; ++cancelled) {
    int left = cancelled;
    const auto receipt = WritePart(path_, folder, 0, block, [&] { return left-- > 0; });
    if (receipt.ok()) break;
    ASSERT_THAT(receipt, FailsWith(StatusCode::kCancelled, "cancelled"));
    EXPECT_THAT(NamesIn(path_ / folder), ElementsAre("staging"));
    EXPECT_THAT(NamesIn(path_ / folder / "staging"), IsEmpty());
  }
  EXPECT_GE(cancelled, 4);
  EXPECT_THAT(WritePart(path_, folder, 0, block, []() -> bool { throw std::runtime_error("no"); }),
              FailsWith(StatusCode::kAborted, "no"));
}

TEST_F(Saving, DiscardRemovesOnlyAnUnpublishedFolder) {
  const std::string first = Begin();
  Write(first, Model(1));
  DiscardSave(path_, first);
  EXPECT_THAT(NamesIn(path_), IsEmpty());

  ASSERT_THAT(SaveVersion(2), IsOk());
  const std::string published = Open().folder();
  DiscardSave(path_, published);
  // Nor when the manifest cannot say which is published.
  const std::string manifest = ReadFile(path_ / kManifest);
  WriteFile(path_ / kManifest, "{");
  DiscardSave(path_, published);
  WriteFile(path_ / kManifest, manifest);
  EXPECT_EQ(SavedVersion(), 2);
}

TEST_F(Saving, NothingOfTheUsersIsRemoved) {
  ASSERT_THAT(SaveVersion(1), IsOk());
  const std::string link = "kvstore-0000000000-0123456789abcdef";
  const std::vector<fs::path> theirs = {
      path_ / "manifest.json",
      path_ / "part-0-0.safetensors",
      path_ / "kvstore-1" / "part-0-0.safetensors",
      path_ / (link + ".copy") / "part-0-0.safetensors",
      path_ / Open().folder() / "notes.txt",
      root_ / "linked" / "part-0-0.safetensors",
      root_ / "linked" / "staging" / "kvstore-0.tmp",
  };
  for (const fs::path& file : theirs) {
    fs::create_directories(file.parent_path());
    WriteFile(file, "mine");
  }
  fs::create_directory_symlink(root_ / "linked", path_ / link);

  ASSERT_THAT(SaveVersion(2, {.keep = 1}), IsOk());
  for (const std::string& folder : {link, "kvstore-1"s, "."s, ""s, "../linked"s}) {
    DiscardSave(path_, folder);
    EXPECT_FALSE(WritePart(path_, folder, 0, Model(3), {}).ok()) << folder;
    EXPECT_FALSE(PublishSave(path_, folder, {}, "3").ok()) << folder;
  }
  for (const fs::path& file : theirs) EXPECT_EQ(ReadFile(file), "mine") << file;
  EXPECT_THAT(NamesIn(theirs[4].parent_path()), ElementsAre("notes.txt"));
  EXPECT_EQ(SavedVersion(), 2);
}

TEST_F(Saving, ImpossiblePathsAreRefused) {
  for (const std::string& path : {""s, path_.string() + "\0x"s}) {
    EXPECT_THAT(BeginSave(path), FailsWith(StatusCode::kInvalidArgument, "path"));
    EXPECT_THAT(Checkpoint::Open(path), FailsWith(StatusCode::kInvalidArgument, "path"));
  }
  WriteFile(path_, "a file");
  EXPECT_THAT(BeginSave(path_), FailsWith(StatusCode::kInvalidArgument, "Not a directory"));
  EXPECT_THAT(Checkpoint::Open(path_), FailsWith(StatusCode::kInvalidArgument, "Not a directory"));

  fs::create_directory(root_ / "kvstore-9999999999-0123456789abcdef");
  EXPECT_THAT(BeginSave(root_), FailsWith(StatusCode::kFailedPrecondition, "another path"));
}

}  // namespace
}  // namespace kvstore
