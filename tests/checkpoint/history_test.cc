// The generations that a directory keeps, and the paths that lead to them.

#include "checkpoint/export.h"
#include "checkpoint/file_calls.h"
#include "checkpoint/helpers.h"

namespace kvstore {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

class History : public CheckpointTest {
 protected:
  // Returns its folder.
  fs::path Add(int version, const SaveOptions& options = {}) const {
    ThrowIfError(SaveVersion(version, options));
    return path_ / Open().folder();
  }

  static fs::path PartIn(const fs::path& folder) { return folder / *NamesIn(folder).rbegin(); }
  static std::string PathHint(const fs::path& folder) {
    return "give the path '" + folder.string() + "'";
  }
};

TEST_F(History, AsManyAreKeptAsTheLastSaveAsks) {
  for (int version = 1; version <= 3; ++version) Add(version);
  EXPECT_THAT(KeptVersions(), ElementsAre(3, 2));
  for (int version = 4; version <= 6; ++version) Add(version, {.keep = 4});
  EXPECT_THAT(KeptVersions(), ElementsAre(6, 5, 4, 3));
  Add(7, {.keep = 1});
  EXPECT_THAT(KeptVersions(), ElementsAre(7));
  ExpectNoLeftovers();
}

TEST_F(History, ACheckpointWithNoManifestInItsFolderBecomesTheGenerationBefore) {
  fs::copy(kFixture, path_, fs::copy_options::recursive);
  const Checkpoint old = Open();
  const fs::path folder = path_ / old.folder();
  EXPECT_THAT(Checkpoint::Open(folder), IsOk());
  Add(1);
  const Checkpoint kept = ValueOrThrow(Checkpoint::Open(folder));
  EXPECT_EQ(kept.blob(), old.blob());
  EXPECT_THAT(kept.keys(), testing::SizeIs(3));
  EXPECT_THAT(kept.Verify(), IsOk());
}

TEST_F(History, TheFixturesGenerationsOpen) {
  path_ = fs::path(KVSTORE_FIXTURES) / "v1-generations";
  std::vector<std::string> blobs;
  for (const checkpoint::Generation& generation : checkpoint::ListPublished(path_)) {
    const Checkpoint saved = ValueOrThrow(Checkpoint::Open(generation.Directory()));
    EXPECT_THAT(saved.Verify(), IsOk());
    blobs.push_back(saved.blob());
  }
  EXPECT_THAT(blobs, ElementsAre("second", "first"));
  EXPECT_EQ(Open().blob(), "second");
}

TEST_F(History, UnfinishedAndRepeatedSavesPushNoneOut) {
  Add(1);
  ASSERT_THAT(WriteParts(path_, ValueOrThrow(BeginSave(path_)), Model(9), 2), IsOk());
  const std::string folder = ValueOrThrow(BeginSave(path_));
  const auto receipts = ValueOrThrow(WriteParts(path_, folder, Model(2), 2));
  for (int call = 0; call < 2; ++call) {
    ASSERT_THAT(PublishSave(path_, folder, receipts, "2"), IsOk());
    EXPECT_THAT(KeptVersions(), ElementsAre(2, 1));
  }
  // As when the whole call is made again, because a worker died in it.
  Add(2);
  EXPECT_THAT(KeptVersions(), ElementsAre(2, 1));
  Add(2, {.keep = 3});
  EXPECT_THAT(KeptVersions(), ElementsAre(2, 2, 1));
  ExpectNoLeftovers();
}

TEST_F(History, ALateDiscardLeavesAGenerationThatWasPublished) {
  const fs::path first = Add(1);
  Add(2);
  DiscardSave(path_, first.filename());
  EXPECT_THAT(KeptVersions(), ElementsAre(2, 1));
}

TEST_F(History, ADamagedGenerationIsNamedWithTheOneBeforeAndDoesNotPushThatOut) {
  const std::vector<std::function<void(const fs::path&)>> damages = {
      [](const fs::path& folder) { fs::resize_file(PartIn(folder), 10); },
      [](const fs::path& folder) { fs::remove(PartIn(folder)); },
      [](const fs::path& folder) {
        WriteFile(PartIn(folder), ReadFile(PartIn(folder)).replace(20, 1, "!"));
      },
      [](const fs::path& folder) { WriteFile(folder / *NamesIn(folder).begin(), "9"); },
      [](const fs::path& folder) { fs::remove_all(folder); },
  };
  for (const auto& damage : damages) {
    fs::remove_all(path_);
    const fs::path good = Add(1);
    damage(Add(2));
    EXPECT_THAT(Checkpoint::Open(path_), FailsWith(StatusCode::kDataLoss, PathHint(good)));
    Add(3);
    EXPECT_EQ(VersionAt(good), 1);
    Add(4);
    EXPECT_THAT(KeptVersions(), ElementsAre(4, 3));
    ExpectNoLeftovers();
  }
}

TEST_F(History, ALostOrDamagedManifestLosesNoGeneration) {
  for (const bool is_lost : {true, false}) {
    fs::remove_all(path_);
    Add(1);
    const fs::path newest = Add(2);
    is_lost ? void(fs::remove(path_ / kManifest)) : WriteFile(path_ / kManifest, "{");
    EXPECT_THAT(Checkpoint::Open(path_), FailsWith(StatusCode::kDataLoss, PathHint(newest)));
    Add(3);
    EXPECT_THAT(KeptVersions(), ElementsAre(3, 2));
  }
}

TEST_F(History, ASaveThatCannotReadTheManifestLeavesIt) {
  fs::copy(kFixture, path_, fs::copy_options::recursive);
  {
    const FileCallHook hook([&](const std::string& call, const fs::path& path) {
      return call == "open" && path == path_ / kManifest ? EIO : 0;
    });
    EXPECT_THAT(SaveVersion(1), FailsWith(StatusCode::kUnavailable, kManifest));
  }
  EXPECT_THAT(Open().keys(), testing::SizeIs(3));
}

TEST_F(History, AFolderMayBeCopiedOrMadeTheNewestButNotWrittenIn) {
  const fs::path first = Add(1);
  Add(2);
  fs::copy(first, root_ / "best");
  for (const fs::path& folder : {first, first / "", root_ / "best"}) {
    EXPECT_THAT(BeginSave(folder), FailsWith(StatusCode::kFailedPrecondition, "one generation"));
    EXPECT_THAT(ExportCheckpoint(folder, folder / "out"),
                FailsWith(StatusCode::kInvalidArgument, "own files"));
    EXPECT_EQ(VersionAt(folder), 1);
  }
  EXPECT_THAT(ExportCheckpoint(path_, first / kManifest),
              FailsWith(StatusCode::kInvalidArgument, "own files"));

  fs::copy(first / kManifest, path_, fs::copy_options::overwrite_existing);
  EXPECT_EQ(SavedVersion(), 1);
}

}  // namespace
}  // namespace kvstore
