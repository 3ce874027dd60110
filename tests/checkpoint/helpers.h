#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "checkpoint/history.h"
#include "checkpoint/reader.h"
#include "checkpoint/samples.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "support/bytes.h"
#include "support/files.h"

namespace kvstore {

namespace fs = std::filesystem;

inline constexpr const char* kManifest = "kvstore-manifest.json";
inline const fs::path kFixture = fs::path(KVSTORE_FIXTURES) / "v1";
inline const fs::path kTableFixture = fs::path(KVSTORE_FIXTURES) / "v1-table";

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

template <typename T>
std::vector<T> ElementsOf(const Buffer& buffer) {
  return {reinterpret_cast<const T*>(buffer.data),
          reinterpret_cast<const T*>(buffer.data + buffer.size)};
}

inline std::set<std::string> NamesIn(const fs::path& directory) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  return names;
}

// A small model whose every value tells its version.
inline Blocks Model(int version) {
  return CountingBlocks(MakeKey("w", DType::kInt32, {6}, 2), 100 * version);
}

// Each test has a directory of its own, and in it `path_`, which does not exist yet.
class CheckpointTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "kvstore-test-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root_ = name;
    path_ = root_ / "checkpoint";
  }
  void TearDown() override { fs::remove_all(root_); }

  Checkpoint Open() const { return ValueOrThrow(Checkpoint::Open(path_)); }

  absl::Status SaveVersion(int version, const SaveOptions& options = {}) const {
    return Save(path_, Model(version), std::to_string(version), 2, options);
  }

  // Expects the checkpoint to be one version of Model, whole.
  int SavedVersion() const { return VersionAt(path_); }
  static int VersionAt(const fs::path& path) {
    const Checkpoint checkpoint = ValueOrThrow(Checkpoint::Open(path));
    const int version = std::stoi(checkpoint.blob());
    for (const SavedBlock& block : Model(version)) {
      EXPECT_EQ(TextOf(ValueOrThrow(checkpoint.Read(*block.key, block.block)).value),
                TextOf(block.image.value));
    }
    return version;
  }

  // From the newest. Expects each to load by its folder's path.
  std::vector<int> KeptVersions() const {
    std::vector<int> versions;
    for (const checkpoint::Generation& generation : checkpoint::ListPublished(path_)) {
      versions.push_back(VersionAt(generation.Directory()));
    }
    return versions;
  }

  // Expects only the manifest and the published folders, each with a manifest and what that lists.
  void ExpectNoLeftovers() const {
    std::set<std::string> names = {kManifest};
    for (const checkpoint::Generation& generation : checkpoint::ListPublished(path_)) {
      names.insert(generation.folder());
      const auto manifest = ValueOrThrow(checkpoint::ReadManifest(generation.Directory()));
      EXPECT_THAT(NamesIn(generation.Directory()), testing::SizeIs(2 + manifest.parts.size()));
    }
    EXPECT_EQ(NamesIn(path_), names);
  }

  fs::path root_;
  fs::path path_;
};

}  // namespace kvstore
