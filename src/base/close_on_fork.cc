#include "base/close_on_fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <memory>

#include "absl/base/dynamic_annotations.h"

namespace kvstore {
namespace {

// For each descriptor, the identity of the file that it had when it was marked, or 0. Marks are
// never removed, since a fork copies descriptors and memory at different moments. The child tells a
// stale mark by the identity.
constexpr std::size_t kMarksPerPage = 4096;
using MarkPage = std::array<std::atomic<std::uint64_t>, kMarksPerPage>;
std::array<std::atomic<MarkPage*>, 4096> mark_pages;

// The kernel numbers sockets and memfds from counters, so an identity does not soon come again.
std::uint64_t IdentityOf(const struct stat& file) {
  return file.st_ino ^ (std::uint64_t{file.st_dev} << 32);
}

// Another thread of the parent may have held any lock, so this makes only async-signal-safe calls.
void CloseMarkedInChild() {
  const int saved_errno = errno;
  const int placeholder = open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (std::size_t index = 0; index < mark_pages.size(); ++index) {
    const MarkPage* page = mark_pages[index].load();
    for (std::size_t slot = 0; page != nullptr && slot < kMarksPerPage; ++slot) {
      const std::uint64_t mark = (*page)[slot].load();
      const auto fd = static_cast<int>(index * kMarksPerPage + slot);
      struct stat file = {};
      if (mark == 0 || fstat(fd, &file) != 0 || IdentityOf(file) != mark) continue;
      if (dup3(placeholder, fd, O_CLOEXEC) < 0) close(fd);
    }
  }
  if (placeholder >= 0) close(placeholder);
  errno = saved_errno;
}

void Mark(int fd, const struct stat& file) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, &CloseMarkedInChild);
  const std::size_t index = static_cast<std::size_t>(fd) / kMarksPerPage;
  if (index >= mark_pages.size()) return;
  MarkPage* page = mark_pages[index].load();
  if (page == nullptr) {
    auto fresh = std::make_unique<MarkPage>();
    if (mark_pages[index].compare_exchange_strong(page, fresh.get())) page = fresh.release();
  }
  (*page)[fd % kMarksPerPage] = IdentityOf(file);
}

}  // namespace

void CloseOnFork(int fd) {
  if (struct stat file = {}; fd >= 0 && fstat(fd, &file) == 0) Mark(fd, file);
}

void CloseOnForkIf(int socket, absl::FunctionRef<bool()> is_ours) {
  // fstat comes first: if the number is reused in between, the mark names a closed socket.
  // ThreadSanitizer would report this harmless look at a reused number as a race with its owner.
  struct stat file = {};
  ABSL_ANNOTATE_IGNORE_READS_BEGIN();
  const bool marks = fstat(socket, &file) == 0 && S_ISSOCK(file.st_mode) && is_ours();
  ABSL_ANNOTATE_IGNORE_READS_END();
  if (marks) Mark(socket, file);
}

}  // namespace kvstore
