// Saves that are killed, frozen or failed at each of their file calls.

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <future>
#include <thread>

#include "checkpoint/file_calls.h"
#include "checkpoint/helpers.h"

namespace kvstore {
namespace {

using absl::StatusCode;
using testing::AnyOf;
using testing::ElementsAre;

// Two saves cannot tell in which order they made such calls.
bool OpensDirectory(const std::string& call, const std::string& path) {
  return call == "open" && fs::is_directory(path);
}

// Runs `work` on its own thread, and holds it before one of its file calls.
class Frozen {
 public:
  Frozen(int call, const std::function<absl::Status()>& work) {
    thread_ = std::thread([this, call, work] {
      int left = call;
      const FileCallHook hook([&](const std::string& name, const std::string& path) {
        if (OpensDirectory(name, path) || left-- != 0) return 0;
        is_held_ = true;
        stopped_.set_value();
        woken_.get_future().wait();
        return 0;
      });
      status_ = work();
      if (!is_held_) stopped_.set_value();
    });
    has_stopped_.wait();
  }
  ~Frozen() { Finish().IgnoreError(); }

  // False if the work has fewer calls.
  bool is_held() const { return is_held_; }

  absl::Status Finish() {
    if (thread_.joinable()) {
      woken_.set_value();
      thread_.join();
    }
    return status_;
  }

  // Runs `other`, and finishes before one of its calls that use a name, since the work cannot
  // observe the rest. Returns whether it had that many.
  bool FinishDuring(int call, const std::function<void()>& other) {
    const FileCallHook hook([&](const std::string& name, const std::string& path) {
      if (name == "fsync" || name == "pwrite" || OpensDirectory(name, path)) return 0;
      if (call-- == 0) Finish().IgnoreError();
      return 0;
    });
    other();
    return call < 0;
  }

 private:
  bool is_held_ = false;
  std::promise<void> stopped_;
  std::future<void> has_stopped_ = stopped_.get_future();
  std::promise<void> woken_;
  absl::Status status_;
  std::thread thread_;
};

class Crash : public CheckpointTest {
 protected:
  void StartFromVersionOne() {
    fs::remove_all(path_);
    ASSERT_THAT(SaveVersion(1), IsOk());
  }

  // Returns whether the save had that many calls.
  bool KillSaveAtCall(int call, int version) {
    const pid_t child = fork();
    if (child == 0) {
      const FileCallHook hook(AtCall(call, [] { return raise(SIGKILL); }));
      _exit(SaveVersion(version).ok() ? 0 : 1);
    }
    int status = 0;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_THAT(status, AnyOf(0, SIGKILL));
    return status == SIGKILL;
  }
};

TEST_F(Crash, AKillAtAnyCallLeavesTheOldCheckpointOrTheNew) {
  std::vector<int> versions;
  for (int call = 0;; ++call) {
    SCOPED_TRACE(call);
    StartFromVersionOne();
    if (!KillSaveAtCall(call, 2)) break;
    versions.push_back(SavedVersion());
    EXPECT_EQ(KeptVersions(), (versions.back() == 1 ? std::vector{1} : std::vector{2, 1}));
    ASSERT_THAT(SaveVersion(3), IsOk());
    EXPECT_EQ(SavedVersion(), 3);
    EXPECT_THAT(KeptVersions(), ElementsAre(3, versions.back()));
    ExpectNoLeftovers();
  }
  EXPECT_TRUE(std::ranges::is_sorted(versions));
  EXPECT_THAT(std::set(versions.begin(), versions.end()), ElementsAre(1, 2));
}

TEST_F(Crash, AKillWhileTheOldestIsRemovedLeavesTheLastTwo) {
  for (int call = 0;; ++call) {
    SCOPED_TRACE(call);
    StartFromVersionOne();
    ASSERT_THAT(SaveVersion(2), IsOk());
    if (!KillSaveAtCall(call, 3)) break;
    const int newest = SavedVersion();
    EXPECT_THAT(KeptVersions(), testing::IsSupersetOf({newest, newest - 1}));
    ASSERT_THAT(SaveVersion(4), IsOk());
    EXPECT_THAT(KeptVersions(), ElementsAre(4, newest));
    ExpectNoLeftovers();
  }
}

TEST_F(Crash, AKilledFirstSaveIsRefusedAsUnfinished) {
  ASSERT_TRUE(KillSaveAtCall(10, 1));
  EXPECT_THAT(Checkpoint::Open(path_), FailsWith(StatusCode::kNotFound, "unfinished save"));
}

TEST_F(Crash, AFullDiskAtAnyCallIsReportedAndLosesNothing) {
  int failures = 0;
  bool is_reached = true;
  for (int call = 0; is_reached; ++call) {
    SCOPED_TRACE(call);
    StartFromVersionOne();
    is_reached = false;
    absl::Status status;
    {
      const FileCallHook hook(AtCall(call, [&] {
        is_reached = true;
        return ENOSPC;
      }));
      status = SaveVersion(2);
    }
    EXPECT_THAT(KeptVersions(), testing::Contains(1));
    if (status.ok()) {
      EXPECT_EQ(SavedVersion(), 2);
      continue;
    }
    ++failures;
    EXPECT_THAT(status, FailsWith(StatusCode::kResourceExhausted, "Free some space"));
    // It is the new one only if the last fsync failed.
    if (SavedVersion() == 1) ExpectNoLeftovers();
  }
  EXPECT_GT(failures, 20);
}

TEST_F(Crash, ASaveThatWakesAtAnyPointOfALaterOneDoesNoHarm) {
  int overtaken = 0;
  bool is_held = true;
  for (int frozen_at = 0; is_held; ++frozen_at) {
    bool is_woken = true;
    for (int woken_at = 0; is_woken; ++woken_at) {
      SCOPED_TRACE(testing::Message() << "frozen at " << frozen_at << ", woken at " << woken_at);
      StartFromVersionOne();
      const std::string folder = ValueOrThrow(BeginSave(path_));
      Frozen earlier(frozen_at, [&] {
        const auto receipts = WriteParts(path_, folder, Model(2), 1);
        absl::Status status =
            receipts.ok() ? PublishSave(path_, folder, *receipts, "2") : receipts.status();
        DiscardSave(path_, folder);
        return status;
      });
      is_held = earlier.is_held();
      is_woken = earlier.FinishDuring(woken_at, [&] { EXPECT_THAT(SaveVersion(3), IsOk()); });
      const absl::Status status = earlier.Finish();
      // It may have been published, and been overtaken before it could tell.
      ASSERT_THAT(KeptVersions(), ElementsAre(3, AnyOf(2, status.ok() ? 2 : 1)));
      if (!status.ok()) {
        ++overtaken;
        ASSERT_EQ(status.code(), StatusCode::kFailedPrecondition) << status;
      }
      ASSERT_EQ(SavedVersion(), 3);
      ExpectNoLeftovers();
    }
  }
  EXPECT_GT(overtaken, 100);
}

TEST_F(Crash, ABeginThatWakesLateStillGetsTheHighestGeneration) {
  for (int call = 0; call < 2; ++call) {
    StartFromVersionOne();
    std::string folder;
    Frozen begin(call, [&] {
      folder = ValueOrThrow(BeginSave(path_));
      return absl::OkStatus();
    });
    ASSERT_TRUE(begin.is_held());
    ASSERT_THAT(SaveVersion(2), IsOk());
    ASSERT_THAT(SaveVersion(3), IsOk());
    ASSERT_THAT(begin.Finish(), IsOk());
    EXPECT_GT(folder, Open().folder());
    EXPECT_EQ(SavedVersion(), 3);
  }
}

TEST_F(Crash, ADiscardThatRacesWithPublishingLeavesAWholeCheckpoint) {
  std::set<int> versions;
  bool is_held = true;
  for (int frozen_at = 0; is_held; ++frozen_at) {
    bool is_woken = true;
    for (int woken_at = 0; is_woken; ++woken_at) {
      SCOPED_TRACE(testing::Message() << "frozen at " << frozen_at << ", woken at " << woken_at);
      StartFromVersionOne();
      const std::string folder = ValueOrThrow(BeginSave(path_));
      const auto receipts = ValueOrThrow(WriteParts(path_, folder, Model(2), 1));
      Frozen publish(frozen_at, [&] { return PublishSave(path_, folder, receipts, "2"); });
      is_held = publish.is_held();
      is_woken = publish.FinishDuring(woken_at, [&] { DiscardSave(path_, folder); });
      const int expected = publish.Finish().ok() ? 2 : 1;
      ASSERT_EQ(SavedVersion(), expected);
      versions.insert(expected);
    }
  }
  EXPECT_THAT(versions, ElementsAre(1, 2));
}

TEST_F(Crash, TwoPublishersOfOneFolderNeverMixTheirFiles) {
  std::set<int> versions;
  for (int call = 0;; ++call) {
    SCOPED_TRACE(call);
    StartFromVersionOne();
    const std::string folder = ValueOrThrow(BeginSave(path_));
    const auto first = ValueOrThrow(WriteParts(path_, folder, Model(2), 2));
    const auto second = ValueOrThrow(WriteParts(path_, folder, Model(3), 2));
    Frozen publish(call, [&] { return PublishSave(path_, folder, first, "2"); });
    if (!publish.is_held()) break;
    const int expected = PublishSave(path_, folder, second, "3").ok() ? 3 : 2;
    publish.Finish().IgnoreError();
    EXPECT_EQ(SavedVersion(), expected);
    ExpectNoLeftovers();
    versions.insert(expected);
  }
  EXPECT_THAT(versions, ElementsAre(2, 3));
}

TEST_F(Crash, AnOpenThatASaveInterruptsGetsTheNewCheckpoint) {
  // The manifest, the blob and two parts.
  for (int call = 0; call < 4; ++call) {
    StartFromVersionOne();
    const FileCallHook hook(
        AtCall(call, [&] { return SaveVersion(2, {.keep = 1}).ok() ? 0 : EIO; }));
    EXPECT_EQ(SavedVersion(), 2);
  }
}

TEST_F(Crash, EverythingIsSyncedBeforeWhatDependsOnIt) {
  path_ = fs::canonical(root_) / "new" / "checkpoint";
  // Files and directories with changes that a power cut could undo.
  std::set<fs::path> unsynced;
  int manifests = 0;
  int removals = 0;
  const FileCallHook hook([&](const std::string& call, const fs::path& path) {
    if (call == "fsync") unsynced.erase(path);
    if (call == "pwrite") unsynced.insert(path);
    if (call == "unlink" || path == path_ / kManifest) {
      if (call == "open") return 0;
      ++(call == "unlink" ? removals : manifests);
      EXPECT_THAT(unsynced, testing::IsEmpty()) << call << " " << path;
    }
    if (call == "mkdir" || (call == "rename" && path.filename() != "sealed")) {
      unsynced.insert(path.parent_path());
    }
    return 0;
  });
  for (const int version : {1, 2, 3}) {
    ASSERT_THAT(SaveVersion(version), IsOk());
    EXPECT_THAT(unsynced, testing::IsEmpty());
  }
  EXPECT_EQ(manifests, 3);
  EXPECT_EQ(removals, 4);
}

}  // namespace
}  // namespace kvstore
