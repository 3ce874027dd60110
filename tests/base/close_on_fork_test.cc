#include "base/close_on_fork.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/unique_fd.h"
#include "gtest/gtest.h"

namespace kvstore {
namespace {

enum class InChild { kSameFile, kPlaceholder, kClosed };

InChild FateOf(const UniqueFd& file) {
  struct stat before = {};
  fstat(file.get(), &before);
  const pid_t child = fork();
  if (child == 0) {
    struct stat after = {};
    if (fstat(file.get(), &after) != 0) _exit(static_cast<int>(InChild::kClosed));
    const bool same = after.st_ino == before.st_ino && after.st_dev == before.st_dev;
    _exit(static_cast<int>(same ? InChild::kSameFile : InChild::kPlaceholder));
  }
  int status = 0;
  waitpid(child, &status, 0);
  return static_cast<InChild>(WEXITSTATUS(status));
}

TEST(CloseOnFork, AppliesToTheFileAndNotToItsNumber) {
  UniqueFd marked(memfd_create("marked", 0));
  const int number = marked.get();
  CloseOnFork(number);
  EXPECT_EQ(FateOf(marked), InChild::kPlaceholder);
  marked = UniqueFd();

  const UniqueFd users(memfd_create("user's", 0));
  ASSERT_EQ(users.get(), number);
  EXPECT_EQ(FateOf(users), InChild::kSameFile);
}

TEST(CloseOnFork, LeavesWhatHasTakenTheNumberOfALibrarysSocket) {
  const UniqueFd file(memfd_create("user's", 0));
  CloseOnForkIf(file.get(), [] { return true; });
  EXPECT_EQ(FateOf(file), InChild::kSameFile);

  const UniqueFd connection(socket(AF_UNIX, SOCK_STREAM, 0));
  CloseOnForkIf(connection.get(), [] { return false; });
  EXPECT_EQ(FateOf(connection), InChild::kSameFile);
  CloseOnForkIf(connection.get(), [] { return true; });
  EXPECT_EQ(FateOf(connection), InChild::kPlaceholder);
}

}  // namespace
}  // namespace kvstore
