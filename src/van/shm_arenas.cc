#include "van/shm_arenas.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <thread>
#include <utility>

#include "base/host_region.h"
#include "base/status.h"
#include "van/incoming_body.h"
#include "van/poller.h"
#include "van/shm_mapping.h"

namespace kvstore {
namespace {

// The limit for each connection. It bounds how much is withdrawn when a frozen peer is lost.
constexpr std::size_t kMostLentBytes = std::size_t{8} << 20;
// The receiver maps an arena in parts of this size, which do not overlap: a GPU pins a page once.
constexpr std::size_t kWindowBytes = std::size_t{64} << 20;

bool CanBeLent(std::uint64_t offset, std::size_t size) {
  return size <= kLongestLentBody && offset % IncomingBody::kAlignment == 0 &&
         offset % kWindowBytes + size <= kWindowBytes;
}

}  // namespace

ArenaLender::~ArenaLender() {
  for (const Loan& loan : loans_) arena_->Withdraw(loan.body);
}

std::optional<std::uint64_t> ArenaLender::OffsetOf(const Buffer& body) {
  if (!arena_ || body.size == 0 || lent_bytes_ + body.size > kMostLentBytes) return std::nullopt;
  const std::optional<std::uint64_t> offset = arena_->OffsetOf(body);
  if (!offset || !CanBeLent(*offset, body.size)) return std::nullopt;
  if (!peer_has_file_) peer_has_file_ = Catching([&] { socket_->SendFile(arena_->file()); }).ok();
  return peer_has_file_ ? offset : std::nullopt;
}

void ArenaLender::Lend(Buffer body, std::uint64_t position) {
  lent_bytes_ += body.size;
  loans_.push_back({std::move(body), position});
}

void ArenaLender::EndLoansUpTo(std::uint64_t position) {
  for (; !loans_.empty() && loans_.front().position <= position; loans_.pop_front()) {
    lent_bytes_ -= loans_.front().body.size;
  }
}

struct ArenaView::Windows {
  // Unmaps a large arena on another thread. If the peer has died, unmapping frees all of its
  // memory, which a failover must not wait for.
  static void Delete(Windows* windows) {
    std::unique_ptr<Windows> doomed(windows);
    if (doomed->file_bytes <= 4 * kWindowBytes) return;
    Catching([&] { std::thread([doomed = std::move(doomed)] {}).detach(); }).IgnoreError();
  }

  bool Has(std::uint64_t offset, std::size_t size) {
    const auto fits = [&] { return offset <= file_bytes && size <= file_bytes - offset; };
    // Only a file that cannot shrink is safe to read.
    if (struct stat status = {}; !fits() && fstat(file.get(), &status) == 0) {
      const int seals = fcntl(file.get(), F_GET_SEALS);
      if (seals >= 0 && (seals & F_SEAL_SHRINK) != 0) file_bytes = status.st_size;
    }
    return fits();
  }

  UniqueFd file;
  std::uint64_t file_bytes = 0;
  std::map<std::uint64_t, std::shared_ptr<HostRegion>> mapped;
};

std::optional<Buffer> ArenaView::At(std::uint64_t offset, std::size_t size) {
  if (!windows_) windows_ = {new Windows{socket_->TakeLaterFile()}, Windows::Delete};
  if (!CanBeLent(offset, size) || !windows_->Has(offset, size)) {
    throw Error(ErrorCode::kUnavailable,
                "the peer names shared memory that has not come. Run one version of kvstore on "
                "every node, and check the limit on open files (ulimit -n).");
  }
  const std::uint64_t begin = offset - offset % kWindowBytes;
  auto window = windows_->mapped.find(begin);
  if (window == windows_->mapped.end()) {
    const std::shared_ptr<void> mapping = MapArenaWindow(windows_->file.get(), begin, kWindowBytes);
    if (!mapping) return std::nullopt;
    auto region =
        HostRegion::Declare({static_cast<std::byte*>(mapping.get()), kWindowBytes, false}, mapping);
    window = windows_->mapped.emplace(begin, std::move(region)).first;
  }
  HostRegion& region = *window->second;
  region.backed_bytes = std::min<std::uint64_t>(kWindowBytes, windows_->file_bytes - begin);
  return Buffer{region.layout.begin + (offset - begin), size, windows_};
}

void ArenaView::Read(std::uint64_t offset, const Buffer& target) const {
  for (std::size_t done = 0; done < target.size;) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(windows_->file.get(), target.data + done, target.size - done,
                                 static_cast<off_t>(offset + done)));
    if (count <= 0) ThrowExhausted("read a peer's memory", errno);
    done += count;
  }
}

}  // namespace kvstore
